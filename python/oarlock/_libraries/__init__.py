"""The other libraries in the process: which are loaded, how old they are, and their insides."""
