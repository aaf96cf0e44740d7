"""The bridges. Each is a module with `call`, and none names an operator or an operand."""
