"""What makes a model a stream: inputs that are fixed, ports that become state, and a decoder's cache."""
