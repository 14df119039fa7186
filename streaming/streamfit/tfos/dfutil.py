"""DataFrames as TFRecord files of `tf.train.Example`, on any Hadoop path. It needs no extra jar and no TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pyspark import RDD, SparkContext
from pyspark.sql import DataFrame, Row, SparkSession, types

from streamfit.ingest.files import FileSplit
from streamfit.protocol.errors import ConfigError, InputError
from streamfit.sources.files.contents import contents
from streamfit.tfos.tasks import tfrecords
from streamfit_connectors.filesystems.locations import local_path, open_folder
from streamfit_connectors.records.tfrecord import example_class
from streamfit_connectors.spark.logs import plain_uri

_LISTS = {
    **dict.fromkeys(("float", "double"), "float_list"),
    **dict.fromkeys(("boolean", "tinyint", "smallint", "int", "bigint", "long"), "int64_list"),
    **dict.fromkeys(("string", "binary"), "bytes_list"),
}
_SAMPLE = 1000

loadedDF: WeakKeyDictionary[DataFrame, str] = WeakKeyDictionary()
"""The directory that each DataFrame of `loadTFRecords` came from."""


def isLoadedDF(df: DataFrame) -> bool:
    return df in loadedDF


def saveAsTFRecords(df: DataFrame, output_dir: str) -> None:
    """Writes a file `part-r-NNNNN` for each partition, in a new directory."""
    convert = toTFExample(df.dtypes)
    lines = df.rdd.mapPartitions(lambda rows: zip(tfrecords.as_lines(bytes(each) for each, _ in convert(rows))))
    text = df.sparkSession.createDataFrame(lines, "line binary").selectExpr("cast(line as string)")
    text.write.options(compression="none", lineSep="\n", maxRecordsPerFile=0).text(output_dir)
    folder = open_folder(output_dir, df.sparkSession.sparkContext)
    for name in folder.names():
        if written := re.fullmatch(r"part-(\d+)-.*\.txt", name):
            folder.publish(name, f"part-r-{written[1]}")
            folder.delete(f".{name}.crc")


def readTFRecords(sc: SparkContext, input_dir: str) -> RDD[tuple[bytes, None]]:
    """What `newAPIHadoopFile` gave with `TFRecordFileInputFormat`. It takes files, directories and patterns."""
    spark = _session(sc)
    listing = spark.read.format("binaryFile").load(re.split(r",(?![^{]*\})", input_dir)).select("path", "length")
    found = sorted((plain_uri(uri), size) for uri, size in listing.collect() if size)
    splits = [
        FileSplit(number, uri, size, (0, size), str(path) if (path := local_path(uri)) else None)
        for number, (uri, size) in enumerate(found)
    ]
    local, remote = ([each for each in splits if bool(each.local_path) == wanted] for wanted in (True, False))
    frames = [
        frame.mapInArrow(partial(tfrecords.read_records, opener), "record binary")
        for frame, opener in (*contents(spark, local), *contents(spark, remote))
    ]
    return sc.union([frame.rdd for frame in frames] or [sc.emptyRDD()]).map(lambda row: (bytes(row[0]), None))


def loadTFRecords(sc: SparkContext, input_dir: str, binary_features: Sequence[str] = ()) -> DataFrame:
    """A feature is an array if any of the first 1,000 records has several values for it."""
    records = readTFRecords(sc, input_dir)
    if not (sample := records.take(_SAMPLE)):
        raise InputError(f"There are no records in {input_dir}.")
    schema = _schema([example_class().FromString(record) for record, _ in sample], binary_features)
    frame = _session(sc).createDataFrame(records.map(partial(_typed_row, schema)), schema, verifySchema=False)
    loadedDF[frame] = input_dir
    return frame


def toTFExample(dtypes: Sequence[tuple[str, str]]) -> Callable[[Iterable[Any]], Iterator[tuple[bytearray, None]]]:
    """A function for `mapPartitions`, from Rows to pairs of a serialized Example and None. A null has no values."""
    columns = []
    for name, dtype in dtypes:
        element = re.sub(r"^array<(.*)>$", r"\1", dtype)
        if element not in _LISTS:
            raise ConfigError(f"An Example cannot hold column {name!r}, of type {dtype}. Cast it or flatten it.")
        columns.append((name, _LISTS[element], element != dtype))

    def convert(rows: Iterable[Any]) -> Iterator[tuple[bytearray, None]]:
        for row in rows:
            example = example_class()()
            for name, kind, is_array in columns:
                values = [] if (value := row[name]) is None else value if is_array else [value]
                if None in values:
                    raise InputError(f"An Example cannot hold the null inside an array of column {name!r}.")
                stored = getattr(example.features.feature[name], kind)
                stored.SetInParent()
                stored.value.extend(
                    values if kind == "float_list" else map(int if kind == "int64_list" else _bytes, values)
                )
            yield bytearray(example.SerializeToString(deterministic=True)), None

    return convert


def fromTFExample(iter: Iterable[tuple[bytes, Any]], binary_features: Sequence[str] = ()) -> Iterator[Row]:
    """For `mapPartitions`. A feature with one value becomes that value, and one with none becomes None."""
    for record, _ in iter:
        features = example_class().FromString(bytes(record)).features.feature
        values = {name: _values(name, features[name], name in binary_features) for name in sorted(features)}
        yield Row(**{name: each if len(each) > 1 else each[0] if each else None for name, each in values.items()})


def infer_schema(example: Any, binary_features: Sequence[str] = ()) -> types.StructType:
    return _schema([example], binary_features)


def _schema(examples: Sequence[Any], binary_features: Sequence[str]) -> types.StructType:
    kinds: dict[str, str | None] = {}
    arrays = set()
    for name, feature in (item for example in examples for item in example.features.feature.items()):
        kinds[name] = kinds.get(name) or feature.WhichOneof("kind")
        if len(_stored(feature)) > 1:
            arrays.add(name)
    schema = types.StructType()
    for name, kind in sorted(kinds.items()):
        text = types.BinaryType() if name in binary_features else types.StringType()
        element = {"int64_list": types.LongType(), "float_list": types.DoubleType()}.get(kind or "", text)
        schema.add(name, types.ArrayType(element) if name in arrays else element)
    return schema


def _typed_row(schema: types.StructType, pair: tuple[bytes, None]) -> list[Any]:
    features = example_class().FromString(pair[0]).features.feature
    if unknown := set(features) - set(schema.names):
        raise InputError(f"Feature {min(unknown)!r} is in none of the first {_SAMPLE} records. Use readTFRecords.")
    row: list[Any] = []
    for field in schema:
        element = getattr(field.dataType, "elementType", field.dataType)
        values = _values(field.name, features[field.name], element == types.BinaryType())
        kind, is_array = features[field.name].WhichOneof("kind"), element != field.dataType
        if values and (kind != _LISTS[element.simpleString()] or (len(values) > 1 and not is_array)):
            raise InputError(
                f"Feature {field.name!r} is {field.dataType.simpleString()} in the first {_SAMPLE} records, and a "
                f"later one has a {kind} of {len(values)}. Use readTFRecords."
            )
        row.append(values if is_array else values[0] if values else None)
    return row


def _stored(feature: Any) -> Sequence[Any]:
    return getattr(feature, kind).value if (kind := feature.WhichOneof("kind")) else ()


def _values(name: str, feature: Any, binary: bool) -> list[Any]:
    if feature.WhichOneof("kind") != "bytes_list":
        return list(_stored(feature))
    try:
        return [bytearray(each) if binary else each.decode() for each in _stored(feature)]
    except UnicodeDecodeError:
        raise InputError(f"Feature {name!r} is not UTF-8 text. Name it in `binary_features`.") from None


def _bytes(value: str | bytes | bytearray) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _session(sc: SparkContext) -> SparkSession:
    return SparkSession.getActiveSession() or SparkSession(sc)
