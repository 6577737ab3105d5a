"""The server's only code that knows gRPC."""
