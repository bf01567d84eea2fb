"""One module for each runtime, so that only those in use need their packages."""
