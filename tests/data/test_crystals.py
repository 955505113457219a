"""One crystal file to its structure and its graph."""

import itertools
import re

import numpy as np
import pytest

import cells
from haiku_models.data.crystals import builder, elements, neighbors
from haiku_models.data.examples import UnreadableError
from support import assert_same_bits

FCC = "_symmetry_space_group_name_H-M 'F m -3 m'"
SALT = cells.cif(5.64, ["Na1 0 0 0 1", "Cl1 0.5 0.5 0.5 1"], FCC)


def parse(text):
    return builder.parse(text.encode())


@pytest.mark.parametrize(
    ("file", "contents", "sites", "volume"),
    [
        ("1011031.cif", "Si4 C4", 8, 82.77),
        ("2013551.cif", "Mg1 I2", 3, 102.53),
        ("4003024.cif", "Cs1 In0.067 Sn0.9 Cl3", 5, 171.81),
        ("Cod_2100513.cif", "Ca4 Nb2 Al2 O12", 20, 222.05),
        ("CsI3Pb.cif", "Cs4 Pb4 I12", 20, 887.78),
        ("Li10GeP2S12.cif", "Li20.2 Ge2.06 P3.94 S24", 58, 952.35),
        ("OneLineSymmP1.cif", "Ga4 Pb2 O8", 14, 210.92),
        ("cif_implicit_hydrogens_cod_1011130.cif", "N4 Cl4", 8, 278.83),
        ("nosymm.cif", "C60 H96 O8", 164, 1327.91),
        ("POSCAR_FePO4_vasp4", "Fe4 P4 O16", 24, 300.66),
        ("POSCAR_LiFePO4", "Li4 Fe4 P4 O16", 28, 300.13),
        ("POSCAR_symbols_natoms_multilines", "Cr16 Fe35 Ni2", 53, 621.35),
        ("POSCAR_Pt_slab", "Pt36", 36, 1036.52),
        ("POSCAR_OH_cartesian", "O1 H1", 2, 11.48),
    ],
)
def test_real_awkward_files(shared, file, contents, sites, volume):
    found = builder.parse((shared / "crystals" / "awkward" / file).read_bytes())
    expected = {symbol: float(x) for symbol, x in re.findall(r"([A-Za-z]+)([0-9.]+)", contents)}
    assert found.contents() == pytest.approx(expected, abs=0.005)
    assert len(found.positions) == sites
    assert abs(np.linalg.det(found.lattice)) == pytest.approx(volume, abs=0.005)


def test_rock_salt_however_it_is_saved():
    expected = neighbors.edges(parse(SALT), 12, 8.0)
    salt = parse(SALT)
    everything = [
        f"{'Na' if z == 11 else 'CL'} {x} {y} {w} ?"
        for (z,), (x, y, w) in zip(salt.elements, salt.positions, strict=True)
    ]
    places = "\n".join(" ".join(map(str, row / 2)) + " T T F" for row in salt.positions)
    for content in [
        ("\ufeff# Å\n" + SALT).replace("\n", "\r\n").encode(),
        ("# Å\n" + SALT).encode("latin-1"),
        SALT.encode("utf-16"),
        SALT.replace(FCC, "_space_group_IT_number 225").encode(),
        SALT.replace(FCC, "_space_group.name_H-M_ref Fm-3m").encode(),
        SALT.replace(FCC, "_space_group_name_Hall 'not known'\n" + FCC).encode(),
        ("data_global\n_journal_year 1913\n" + SALT).encode(),
        cells.cif("5.640(2)", everything, FCC).encode(),
        b"Na Cl\n1 2 4\n5.64 0 0\n0 2.82 0\n0 0 1.41\n4 4\nSelective\nDirect\n"
        + "\n".join(" ".join(map(str, row)) + " T T F" for row in salt.positions).encode(),
        f"\n11.28 ! a\n.5 0 0\n0 .5 0\n0 0 .5\nNa_pv Cl/3f\n4 4\nS\nCart\n{places}\n\n".encode(),
    ]:
        found = builder.parse(content)
        assert found.contents() == {"Na": 4, "Cl": 4}
        for name, array in neighbors.edges(found, 12, 8.0).items():
            np.testing.assert_allclose(np.sort(array, 0), np.sort(expected[name], 0), rtol=1e-6)


def test_a_shared_site_is_one_site_and_rounded_thirds_are_one_atom():
    shared = parse(cells.cif(4.2, ["Mg1 0 0 0 0.5", "O1 .5 .5 .5 0.9", "Fe1 1 0 0 0.5"], FCC))
    assert shared.contents() == pytest.approx({"O": 3.6, "Mg": 2, "Fe": 2})
    assert shared.elements.tolist() == [[12, 26]] * 4 + [[8, 0]] * 4
    symmetry = "_cell_angle_gamma 120\n_symmetry_space_group_name_H-M 'P 63/m m c'"
    hexagonal = parse(cells.cif(3.2, ["Mg 0.333 0.667 0.25 1"], symmetry))
    np.testing.assert_allclose(np.sort(hexagonal.positions[:, 0]), [1 / 3, 2 / 3], atol=1e-9)


@pytest.mark.parametrize(
    ("symmetry", "atoms"),
    [
        ("_space_group_IT_number 166\n_cell_angle_gamma 120", 3),
        ("_space_group_name_H-M_alt 'R -3 m H'\n_cell_angle_gamma 120", 3),
        ("_space_group_IT_number 166", 1),  # A cube is a rhombohedral cell.
        ("_space_group_name_H-M_alt 'R -3 m'", 1),
        ("_space_group_name_H-M_alt 'F d -3 m S'", 8),
        ("_space_group_name_H-M_alt 'F d -3 m Z'", 16),
        ("_space_group_name_H-M_alt 'P 21/c'", 2),
        ("_symmetry_cell_setting cubic\n_space_group_name_H-M_alt ?", 1),
    ],
)
def test_the_origin_has_the_multiplicity_of_the_international_tables(symmetry, atoms):
    assert parse(cells.cif(6, ["Bi 0 0 0 1"], symmetry)).contents() == {"Bi": atoms}


def test_partly_occupied_atoms_count_once_when_the_whole_cell_is_listed():
    centred = "_space_group_name_H-M_alt 'I m -3 m'"
    corner, centre = "Fe 0 0 0 0.5", "Fe .5 .5 .5 0.5"
    assert parse(cells.cif(3, [corner, centre], centred)).contents() == {"Fe": 1}
    assert parse(cells.cif(3, [corner, corner, centre, centre], centred)).contents() == {"Fe": 2}


def test_the_formula_decides_what_a_label_in_capitals_is():
    atoms = ["HO1 0 0 0 1", "CA .5 0 0 1", "NH4 0 .5 0 1"]
    for formula, expected in [("H C N", "H C N"), ("C Ca H Ho N", "N Ca Ho")]:
        found = parse(cells.cif(6, atoms, f"_chemical_formula_sum '{formula}'"))
        assert list(found.contents()) == expected.split()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" \n", "is empty"),
        ("<html>Not found</html>", "neither a CIF nor a POSCAR"),
        (SALT[:-5], "no valid CIF: line 6"),
        (SALT + SALT.replace("made_up", "more"), "holds 2 structures"),
        (SALT.replace("_cell_length_b 5.64", ""), "no usable _cell_length_b"),
        (SALT.replace("Na1", "Qq1"), "'Qq1', which is no element"),
        (SALT.replace("0.5 0.5 0.5", "0.5 ? 0.5"), "atom Cl1 coordinates"),
        (SALT.replace("0.5 0.5 0.5", "0 0 0"), r"at \(0, 0, 0\): 1 Na \+ 1 Cl"),
        (SALT.replace("F m", "F d"), "leaves the origin or the axes open"),
        (SALT.replace(FCC, "_space_group_IT_number 62"), "leaves the origin or the axes open"),
        (SALT.replace("F m -3 m", "P 6/m m m"), "does not fit the cell"),
        (SALT.replace(FCC, "_space_group_magn.name_BNS Fm-3m"), "name_bns is not understood"),
        (SALT.replace("F m", "Z z"), "no known space group"),
        (SALT.replace("5.64", "0.564"), "angstroms"),
        (SALT.replace("5.64", "5640"), "the limit is 1,000"),
        ("t\n1\n3 0 0\n0 3 0\n0 0 3\n1\nDirect\n0 0 0\n", "names no elements"),
        ("t\n1\n3 0 0\n0 3 0\n0 0 3\nSi\n2\nDirect\n0 0 0\n", "expected 2 lines"),
        ("t\n1\n3 0 0\n0 3 0\n3 3 0\nSi\n1\nCart\n0 0 0\n", "no cell with a volume"),
        ("t\n1\n3 0 0\n0 3 0\n0 0 3\nSi\n999999999999\nDirect\n", "expected 1 to 10,000"),
    ],
    ids=lambda value: value[:12],
)
def test_an_unreadable_file_says_why(text, reason):
    with pytest.raises(UnreadableError, match=reason):
        parse(text)


@pytest.mark.parametrize(
    "lattice",
    [
        np.eye(3) * [1.5, 1.7, 2.0],
        [[3, 0, 0], [14.3, 2, 0], [-8, 5.1, 2.5]],
        np.eye(3) * [3, 4, 40],
    ],
    ids=["tiny", "skewed", "slab"],
)
def test_neighbours_equal_a_search_of_all_images(lattice):
    lattice, positions = np.array(lattice, float), np.random.default_rng(0).random((3, 3))
    found = neighbors.edges(parse(cells.poscar(lattice, positions, ["H", "C", "O"])), 12, 8.0)
    reach = np.ceil(8.1 * np.linalg.norm(np.linalg.inv(lattice), axis=0)).astype(int) + 1
    shifts = np.array(list(itertools.product(*(range(-n, n + 1) for n in reach))))
    for site in range(3):
        distances = np.linalg.norm(
            (positions[None] + shifts[:, None] - positions[site]) @ lattice, axis=2
        )
        order = np.argsort(distances, axis=None)[1:]
        nearest, own = distances.ravel()[order], found["ends"][:, 1] == site
        expected = order[nearest < min(nearest[11], 8) + neighbors.TIE]
        np.testing.assert_allclose(found["distances"][own], distances.ravel()[expected], rtol=1e-6)
        assert found["ends"][own, 0].tolist() == (expected % 3).tolist()
        assert found["weights"][own].sum() == pytest.approx(min(12, len(expected)))


def test_a_tied_shell_shares_the_last_places_and_weights_are_continuous():
    def weights(stretch):
        cell = cells.poscar(np.diag([3, 3, 3 + stretch]), [[0, 0, 0], [0.5] * 3], ["Cs", "Cl"])
        found = neighbors.edges(parse(cell), 12, 8.0)
        own = found["weights"][found["ends"][:, 1] == 0]
        return np.pad(own, (0, 14 - len(own)))

    np.testing.assert_allclose(weights(0), [1] * 8 + [4 / 6] * 6, rtol=1e-6)
    np.testing.assert_allclose(weights(0.02), [1] * 12 + [0] * 2)
    path = np.array([weights(stretch) for stretch in np.linspace(0, 0.02, 41)])
    assert np.abs(np.diff(path, axis=0)).max() < 0.06


def test_a_lone_atom_in_a_large_cell_has_no_edge():
    assert not len(neighbors.edges(parse(cells.cif(30, ["He 0 0 0 1"])), 12, 8.0)["ends"])


def test_built_in_features_tell_the_elements_apart():
    table = np.array(list(elements.built_in().values()))
    assert table.shape == (118, 92)
    assert (table[[0, 7, 25, 57, 78]].sum(axis=1) == 9).all()
    assert len(np.unique(table[:94], axis=0)) == 94


@pytest.mark.parametrize(
    "text",
    [
        SALT + "\nloop_\n_geom_bond_atom_site_label_1\n_geom_bond_distance\nNa1 2.8 Cl1\n",
        SALT.replace("_cell_length_a", "_title 'It's open\n_year 1\n_year 2\n_cell_length_a"),
        SALT.replace("loop_", "loop_\n_author_name\n_author_town\n;\n_cell_x\n;\nloop_", 1),
        SALT.replace("_cell_length_a", "loop_\n_publ_author_name\n_cell_length_a"),
        SALT + "\nloop_\n_atom_type_symbol\n_atom_type_scat_source\nNa Int Tables\n",
        SALT.replace("Na1 0 0 0", "Na1 . . ."),
        SALT.replace("_cell_", "_cell.").replace("_atom_site_", "_atom_site."),
        "data_global\n_journal_year 1999\n" + SALT,
    ],
)
def test_a_cif_with_a_blemish_beside_its_structure_gives_the_structure(text):
    assert text != SALT
    assert_same_bits(parse(text), parse(SALT))
