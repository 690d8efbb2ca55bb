"""One server on several machines. The head drives the others over SSH; they need only Docker and a shell."""
