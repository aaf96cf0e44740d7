"""Compiling and linking an extension, with a cache. It knows nothing of operators."""
