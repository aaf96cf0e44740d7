"""Numbers, dense arrays and sparse arrays, of any library, on their way in and out."""
