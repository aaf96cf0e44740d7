"""The public functions of the built-in operators, a module for each."""
