"""Tables: from a file to cells, to typed columns, to parts, to arrays."""
