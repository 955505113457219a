"""Tables of SMILES to molecular graphs."""
