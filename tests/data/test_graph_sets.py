"""Folders and tables of crystals and molecules, to checked and divided sets."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rdkit import Chem
from rdkit.Chem import Crippen
from rdkit.Chem.Scaffolds import MurckoScaffold

import cells
from haiku_models.data.crystals import builder
from haiku_models.data.crystals import listings as crystals
from haiku_models.data.crystals.dataset import Crystals
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs import building
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.molecules import dataset as molecules
from haiku_models.data.molecules import features
from haiku_models.data.molecules.dataset import Molecules
from haiku_models.errors import UsageError
from support import assert_same_bits


def load_crystals(path, **options):
    graph = {"max_neighbors": 12, "radius": 8.0, "step": 0.2}
    crystals = Crystals({"data": {"path": str(path), **options}, "graph": graph})
    crystals.featurisation = graph | {"atom_features": {str(z): [z] for z in range(1, 101)}}
    return crystals.load()


def load_molecules(path, **options):
    return Molecules({"data": {"path": str(path), "skip_corrupt": True, **options}}).load()


def contents(data):
    return {name: (part.inputs.to_arrays(), part.targets) for name, part in data.parts.items()}


@pytest.mark.slow
def test_a_folder_and_tables_of_texts_or_paths_give_one_set():
    values = cells.folder("set", 30)
    data = load_crystals("set")
    assert [len(part.ids) for part in data.parts.values()] == [24, 3, 3]
    for part in data.parts.values():
        assert part.targets[:, 0].tolist() == [values[name] for name in part.ids]
        assert part.inputs.num_nodes.tolist() == [1 + (int(n[1:]) % 4 > 0) for n in part.ids]
    texts = [
        Path("set", f"{name}.cif").read_text() + "# remark, long\n" * 10_000 for name in values
    ]
    pd.DataFrame({"y": values.values(), "cif": texts}).to_csv("texts.csv", index=False)
    paths = [f"set\\{name}.cif" for name in values]
    pd.DataFrame({"cif": paths, "y": values.values()}).to_parquet("paths.parquet")
    shutil.copytree("set", "headed")
    pd.Series(values, name="y").rename_axis("material_id").to_csv("headed/id_prop.csv", sep=";")
    Path("headed/m3.cif.gz").write_bytes(gzip.compress(Path("headed/m3.cif").read_bytes()))
    Path("headed/m3.cif").unlink()
    pd.DataFrame({"y": values.values(), "cif": texts}).to_csv("texts.tsv", sep="\t")
    pd.DataFrame({"y": values.values(), "name": values.keys()}).to_csv("set/indexed.csv")
    for path in ("texts.csv", "texts.tsv", "paths.parquet", "headed", "set/indexed.csv"):
        assert_same_bits(contents(load_crystals(path)), contents(data))


def test_a_first_row_that_names_a_crystal_is_data_and_row_numbers_are_no_ids():
    for name in range(4):
        Path(f"{name}.cif").write_text(cells.cif(4 + name, ["Na 0 0 0 1"]))
    for text, ids in [
        ("0,1\n1,0\n2,1\n3,0\n", "0123"),
        ("3,failed\n1,0.5\n2,1.5\n0,2.5\n", "3120"),
        (",id,y\n0,3,0.5\n1,2,1.5\n2,1,2.5\n3,0,3.5\n", "3210"),
    ]:
        Path("id_prop.csv").write_text(text)
        assert crystals.labelled(".", GraphSpec()).ids == [*ids]
    shutil.copy("0.cif", "downloaded.txt")
    assert crystals.unlabelled("downloaded.txt", GraphSpec(), "cif").ids == ["downloaded.txt"]


def test_copies_in_two_parts_are_named_and_train_size_counts_labelled_rows(caplog):
    rows = [f"{'C' * n}O,{n + 0.5 if n % 2 else ''}\n" for n in range(1, 21)]
    Path("train.csv").write_text("smiles,y\n" + "".join(rows))
    Path("other.csv").write_text("smiles,y\nN,1\nOCCC,2\n")
    paths = {"validation_path": "other.csv", "test_fraction": 0.0}
    assert len(load_molecules("train.csv", train_size=10, **paths).parts["train"].ids) == 10
    assert re.search(r"1 of the \d+ validation molecules repeat.* by id: 1 = 2\.", caplog.text)
    Path("other.csv").write_text("smiles,price\nN,1\nOCCC,2\n")
    with pytest.raises(UsageError, match=r"'y'"):
        load_molecules("train.csv", **paths)


def test_missing_unreadable_and_duplicate_entries_are_named_together():
    cells.folder("set", 30)
    Path("set/m4.cif").unlink()
    Path("set/m5.cif").write_text("<html>")
    Path("set/m6.cif").write_text(cells.cif(4, ["Lr 0 0 0 1"]))
    with Path("set/id_prop.csv").open("a") as file:
        file.write("m1.cif,7\n")
    lines = (
        "4 of 31",
        "line 5: 'm4' is missing",
        "'m5' is neither",
        "'m6' holds Lr",
        "duplicate of line 2",
    )
    with pytest.raises(UsageError, match="(?s)" + ".*".join(lines)):
        load_crystals("set")
    assert sum(len(p.ids) for p in load_crystals("set", skip_corrupt=True).parts.values()) == 27


@pytest.mark.slow
def test_graphs_are_cached_by_content_and_processes_build_the_same(monkeypatch):
    cells.folder("set", 30)
    monkeypatch.setattr(building, "CHUNK", 8)
    monkeypatch.setattr(building, "_LEAST_FOR_PROCESSES", 1)
    first = load_crystals("set", workers=2)
    shutil.move("set", "moved")
    parsed, parse = [], builder.parse
    monkeypatch.setattr(builder, "parse", lambda text: parsed.append(text) or parse(text))
    assert load_crystals("moved", workers=1).fingerprints == first.fingerprints
    assert not parsed
    with Path("moved/m9.cif").open("a") as file:
        file.write("# edited\n")
    edited = load_crystals("moved", workers=1)
    assert len(parsed) == 8
    assert edited.fingerprints != first.fingerprints
    assert_same_bits(contents(edited), contents(first))


def test_no_composition_is_in_two_parts():
    cells.folder("set")
    Path("set/m0.cif").write_text(cells.cif(6, ["Na1 0 0 0 1", "Na2 .5 .5 .5 1"]))
    parts = load_crystals("set", split="composition", validation_fraction=0.2).parts.values()
    groups = [set(part.inputs.groups) for part in parts]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 6


def test_a_molecules_graph_is_its_heavy_atoms_and_bonds():
    graph = features.MoleculeBuilder(True)(b" CC(=O)Nc1ccccc1.[Na+] ")
    assert graph.nodes["elements"].tolist() == [6, 6, 8, 7, *[6] * 6, 11]
    assert len(graph.edges["ends"]) == 20
    assert {(0, 1), (1, 0), (4, 9)} < set(map(tuple, graph.edges["ends"].tolist()))
    assert graph.group == "c1ccccc1"
    logp = features.MoleculeBuilder()(b"ClC(Cl)(Cl)Br").nodes["features"][:, -3].sum()
    assert logp == pytest.approx(Crippen.MolLogP(Chem.MolFromSmiles("ClC(Cl)(Cl)Br")), abs=2e-3)


@pytest.mark.parametrize(
    ("smiles", "reason"),
    [
        ("", "empty"),
        ("C1CC", "cannot parse"),
        ("CC O", "holds ' '"),
        ("CCé", "holds 'é'"),
        ("CN(C)(C)C", "valence"),
        ("C" * 2001, "the limit is 2,000"),
    ],
    ids=lambda value: value[:9],
)
def test_a_wrong_smiles_says_why(smiles, reason):
    with pytest.raises(UnreadableError, match=reason):
        features.parse(smiles)


@pytest.mark.parametrize(
    "text",
    [
        "CCO\nC#N\nNO\n",
        "CCO ethanol\nC#N cyanide\nNO amine\n",
        "name,Canonical SMILES\na,CCO\nb,C#N\nc,NO\n",
        "id;mol\n1;CCO\n2;C#N\n3;NO\n",
        "smiles\r\nCCO \r\nC#N\r\nNO",
    ],
)
def test_the_smiles_are_found_with_or_without_a_header(text):
    Path("new.csv").write_text(text)
    found = molecules.list_molecules("new.csv", GraphSpec().table.options_for_new_listing, None)
    assert list(found.contents()) == [b"CCO", b"C#N", b"NO"]


@pytest.mark.parametrize("first", ["C", "C1CC(", "[Xx]O"])
def test_a_first_smiles_is_no_header_even_if_it_is_short_or_wrong(first):
    Path("new.csv").write_text(f"{first},first\nCCO,second\nC#N,third\n")
    found = molecules.list_molecules("new.csv", GraphSpec().table.options_for_new_listing, None)
    assert next(found.contents()) == first.encode()


@pytest.mark.slow
def test_the_scaffold_split_of_bbbp(shared, caplog):
    path = shared / "molecules/bbbp/BBBP.csv"
    data = load_molecules(path, target="p_np", split="scaffold")
    assert "Leaving out 11 of 2,050 molecules" in caplog.text
    assert [len(part.ids) for part in data.parts.values()] == [1631, 204, 204]
    smiles = pd.read_csv(path)["smiles"]
    scaffolds = [
        set(smiles[part.ids].map(MurckoScaffold.MurckoScaffoldSmiles))
        for part in data.parts.values()
    ]
    assert sum(map(len, scaffolds)) == len(set.union(*scaffolds))
    assert np.unique(data.parts["test"].targets).tolist() == [0, 1]


def test_a_block_of_a_cif_is_chosen_after_the_files_name():
    blocks = [cells.cif(4.0, [f"{element}1 0 0 0 1"], "") for element in ("Na", "Fe")]
    Path("two.cif").write_text(blocks[0] + blocks[1].replace("made_up", "iron"))
    Path("t.csv").write_text("file,y\ntwo.cif#iron,1\ntwo#0,2\ntwo.cif#tin,3\ntwo.cif,4\n")
    spec = GraphSpec("t.csv")
    iron, sodium, tin, both = crystals.labelled("t.csv", spec).contents()
    assert [builder.parse(own).composition() for own in (iron, sodium)] == [
        builder.parse(block.encode()).composition() for block in blocks[::-1]
    ]
    assert "its blocks are made_up, iron" in str(tin)
    with pytest.raises(UnreadableError, match="choose one by writing #made_up after"):
        builder.parse(both)
    assert list(crystals.unlabelled("two.cif#iron", spec, "file").contents()) == [iron]


def test_atom_map_numbers_change_neither_a_scaffold_nor_what_is_a_copy():
    build = features.MoleculeBuilder(with_scaffold=True)
    plain = build(b"CC1CCCCC1c1ccccc1")
    mapped = build(b"[CH3:1][CH:2]1[CH2:3]CCC[CH:9]1[c:4]1[cH:5]cccc1")
    assert (mapped.group, mapped.identity) == (plain.group, plain.identity)
    assert plain.group == Chem.CanonSmiles("C1CCCCC1c1ccccc1")


def test_a_second_column_of_molecules_is_named(caplog):
    frame = pd.DataFrame({"smiles": ["CCO", "CCN"], "solvent": ["O", "CO"], "y": [1.5, 2]})
    frame.to_csv("t.csv", index=False)
    assert (
        molecules.list_molecules("t.csv", GraphSpec().table.read_options, None).column == "smiles"
    )
    assert "only the molecules in 'smiles', and not those in 'solvent'" in caplog.text
