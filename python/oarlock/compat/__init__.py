"""Oarlock's operators, under the names and arguments that other libraries give them."""
