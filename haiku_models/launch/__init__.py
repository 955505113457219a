"""Running an experiment in its folder, in each of jaxline's modes."""
