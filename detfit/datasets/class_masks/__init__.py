"""Pictures with a class for each pixel. `reading` has the steps in order."""
