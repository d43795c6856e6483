"""What a bundle stores: the graph, the table of the library and the params file."""
