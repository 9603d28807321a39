"""What export measures on the files that it wrote."""
