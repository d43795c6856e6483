"""Reads data as people have it (images, arrays, lists and labels) into what a model's inputs take."""
