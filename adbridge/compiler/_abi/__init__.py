"""What the calling process and the compiler's process share. The compiler may run under another
interpreter, so this imports only the standard library."""
