"""The network as the quantizer sees it, and the rewrites that it makes of it."""
