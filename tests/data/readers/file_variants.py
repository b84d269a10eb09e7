"""The same records, saved in each of the ways that people save them."""

import csv
import gzip
import io
import json
from dataclasses import dataclass

import pyarrow
import pyarrow.parquet

from drafthead.data.readers.conversations import read_conversations

FORMATS = ("jsonl", "array", "indented", "wrapped", "parquet", ",", ";", "\t", "|")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
LINE_ENDS = ("\n", "\r\n", "\r")


@dataclass(frozen=True)
class Variant:
    format: str  # or a table's separator
    encoding: str = "utf-8"
    line_end: str = "\n"
    compressed: bool = False
    untidy: bool = False  # blank rows, names in capitals, and a title above a table

    @property
    def name(self):
        suffix = {"jsonl": "jsonl", "parquet": "parquet", "\t": "tsv"}.get(self.format)
        return (
            f"data.{suffix or ('csv' if len(self.format) == 1 else 'json')}"
            + ".gz" * self.compressed
        )

    def encode(self, records):
        if self.untidy:
            records = [{key.upper(): value for key, value in r.items()} for r in records]
        names = list(dict.fromkeys(key for record in records for key in record))
        if self.format == "parquet":
            data = parquet({name: [record.get(name) for record in records] for name in names})
        else:
            text = self._table(records, names) if len(self.format) == 1 else self._json(records)
            data = text.replace("\n", self.line_end).encode(self.encoding)
        return gzip.compress(data, mtime=0) if self.compressed else data

    def _json(self, records):
        gap = "\n" * self.untidy
        if self.format == "jsonl":
            return "".join(f"{gap}{json.dumps(r, ensure_ascii=False)}\n" for r in records)
        value = {"version": 1, "data": records} if self.format == "wrapped" else records
        return gap + json.dumps(
            value, ensure_ascii=False, indent=None if self.format == "array" else 2
        )

    def _table(self, records, names):
        text = io.StringIO("Exported on Monday\n\n" * self.untidy)
        text.seek(0, io.SEEK_END)
        writer = csv.writer(text, delimiter=self.format, lineterminator="\n" * (1 + self.untidy))
        writer.writerow(names)
        for record in records:
            cells = (record.get(name) for name in names)
            writer.writerow(json.dumps(c) if isinstance(c, list | dict) else c for c in cells)
        return text.getvalue()


def parquet(columns, **options):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, write_page_checksum=True, **options)
    return sink.getvalue()


def read_back(path, data, **options):
    """Each conversation as [role, content] pairs."""
    path.write_bytes(data)
    found = read_conversations(path, **options)
    return [[[m["role"], m["content"]] for m in each.messages] for each in found]
