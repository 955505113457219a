"""Images in folders, arrays and tensorflow-datasets, to pixels."""
