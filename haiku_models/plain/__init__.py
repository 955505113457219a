"""Running a plain jaxline experiment: any `AbstractExperiment` that is not built on ours."""
