"""Small crystals as files."""

import csv
from pathlib import Path

import numpy as np


def poscar(lattice, positions, symbols):
    rows = "\n".join(" ".join(f"{x:.10f}" for x in row) for row in lattice)
    places = "\n".join(" ".join(f"{x:.10f}" for x in row) for row in positions)
    return f"made up\n1.0\n{rows}\n{' '.join(symbols)}\n{'1 ' * len(symbols)}\nDirect\n{places}\n"


def cif(a, atoms, symmetry=""):
    """A cubic cell, with atoms as lines of label, x, y, z and occupancy."""
    cell = "".join(f"_cell_length_{axis} {a}\n" for axis in "abc")
    tags = "".join(
        f"_atom_site_{t}\n" for t in ["label", "fract_x", "fract_y", "fract_z", "occupancy"]
    )
    return f"data_made_up\n{cell}{symmetry}\nloop_\n{tags}" + "\n".join(atoms) + "\n"


def folder(root, count=60):
    """Body-centred and simple cubic cells, whose made-up target follows their size and metal."""
    rng, rows = np.random.default_rng(0), []
    Path(root).mkdir()
    for index in range(count):
        a, metal = round(rng.uniform(3, 5), 3), ["Na", "Fe", "Cs"][index % 3]
        atoms = [f"{metal}1 0 0 0 1", *["Cl1 0.5 0.5 0.5 1"] * (index % 4 > 0)]
        Path(root, f"m{index}.cif").write_text(cif(a, atoms))
        rows.append((f"m{index}", round(1000 + 50 * a + 40 * (index % 3), 2)))
    with Path(root, "id_prop.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return dict(rows)


def supercell(lattice, positions, symbols, matrix):
    """The same crystal in the cell `matrix` @ `lattice`."""
    shifts = np.stack(np.meshgrid(*[np.arange(-6, 7)] * 3), -1).reshape(-1, 1, 3)
    places = ((np.array(positions)[None] + shifts) @ np.linalg.inv(matrix)).round(10)
    inside = ((places >= 0) & (places < 1)).all(axis=2)
    return matrix @ lattice, places[inside], np.broadcast_to(symbols, inside.shape)[inside].tolist()
