"""The ways in which a frame is saved as a table. Each writes to the path that it is given."""

import io
import shutil
import zipfile
from pathlib import Path

import arff
import pandas as pd


def csv(**options):
    return lambda frame, path: frame.to_csv(path, **{"index": False} | options)


def json(orient, **options):
    def write(frame, path):
        frame.to_json(path, orient=orient, date_format="iso", double_precision=15, **options)

    return write


def xlsx(frame, path, **options):
    with Path(path).open("wb") as file:
        frame.to_excel(file, index=False, engine="openpyxl", **options)


def weka(frame, path):
    numeric = {name: column.dtype.kind in "if" for name, column in frame.items()}
    texts = frame.astype({name: "str" for name in frame if not numeric[name]})
    content = {
        "relation": "table",
        "description": "Made for a test.",
        "attributes": [(name, "REAL" if numeric[name] else "STRING") for name in frame],
        "data": texts.astype(object).where(frame.notna(), None).to_numpy().tolist(),
    }
    Path(path).write_text(arff.dumps(content), "utf-8")


def zipped(write, name):
    def packed(frame, path):
        write(frame, "inner")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write("inner", f"data/{name}")
            archive.writestr(f"__MACOSX/data/._{name}", b"\0\5")
            archive.writestr("metadata.json", "{}")
            archive.writestr("README.txt", "About the data.")

    return packed


def parquet_folder(frame, path):
    shutil.rmtree(path, ignore_errors=True)
    Path(path).mkdir()
    Path(path, "_SUCCESS").touch()
    size = len(frame) // 11 + 1
    for number, start in enumerate(range(0, len(frame), size)):
        frame[start : start + size].to_parquet(Path(path, f"part.{number}.parquet"))


def in_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


DIALECTS = {
    "csv": csv(),
    "tabs": csv(sep="\t"),
    "pipes": csv(sep="|"),
    "semicolons": csv(sep=";", decimal=","),
    "all quoted": csv(quoting=1),
    "windows": csv(lineterminator="\r\n", encoding="utf-8-sig"),
    "utf-16": csv(sep="\t", encoding="utf-16"),
    "gzip": csv(compression="gzip"),
}
FORMATS = {
    "xlsx": xlsx,
    "xlsx with a margin": lambda frame, path: xlsx(frame, path, startrow=2, startcol=1),
    **{f"json {o}": json(o) for o in ("records", "columns", "index", "split")},
    "json table": json("table", index=False, indent=2),
    "jsonl": json("records", lines=True),
    "jsonl gzip": json("records", lines=True, compression="gzip"),
    "arff": weka,
    "feather": pd.DataFrame.to_feather,
    "parquet": pd.DataFrame.to_parquet,
    "parquet folder": parquet_folder,
    "zipped csv": zipped(csv(), "t.csv"),
    "zipped xlsx": zipped(xlsx, "t.xlsx"),
    "zipped parquet": zipped(pd.DataFrame.to_parquet, "t.parquet"),
}
WRITERS = DIALECTS | FORMATS
