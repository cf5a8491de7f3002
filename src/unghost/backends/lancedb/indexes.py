"""Building a table's indexes anew. They hold values, words and vectors of rows that were deleted."""

from typing import Any

from unghost import extras

_ALL_SEGMENTS = 2**31 - 1


def columns(dataset: Any) -> set[str]:
    """The top-level columns that have an index on them, or on a field inside them."""
    indexed = {field for index in dataset.describe_indices() for field in index.fields}
    return {field.name() for field in dataset.lance_schema.fields() if indexed & _ids(field)}


def rebuild(dataset: Any, old_files: set[str]) -> None:
    """Every row is new by now, so optimising starts from scratch, with the settings that each index has."""
    dataset.optimize.optimize_indices(num_indices_to_merge=_ALL_SEGMENTS, retrain=True)
    dataset.checkout_latest()
    old = {name.split("/")[1] for name in old_files if name.startswith("_indices/")}
    for index in dataset.describe_indices():
        if any(segment.uuid in old for segment in index.segments):
            _declare_again(dataset, index)  # Lance leaves an index as it is when there are no rows to put in it.


def _ids(field: Any) -> set[int]:
    return {field.id()}.union(*map(_ids, field.children()))


def _declare_again(dataset: Any, index: Any) -> None:
    details, [column] = index.details, index.field_names
    common = {"name": index.name, "replace": True, "train": False}
    if index.index_type.startswith("IVF"):
        dataset.create_index(column, index.index_type, **common, **_vector_settings(details))
    else:
        settings = {name: value for name, value in details.items() if value is not None}
        config = extras.require("lance.indices", "lancedb").IndexConfig(index.index_type.lower(), settings)
        granularity = extras.require("lance.query", "lancedb").DocumentGranularity
        unit = granularity(settings.get("document_granularity", "row"))
        dataset.create_scalar_index(column, config, **common, document_granularity=unit)


def _vector_settings(details: dict[str, Any]) -> dict[str, Any]:
    graph, compression = details.get("hnsw", {}), details.get("compression", {})
    settings = {
        "metric": details.get("metric_type"),
        "target_partition_size": details.get("target_partition_size"),
        "num_sub_vectors": compression.get("num_sub_vectors"),
        "num_bits": compression.get("num_bits"),
        "m": graph.get("max_connections"),
        "ef_construction": graph.get("construction_ef"),
        "max_level": graph.get("max_level"),
    }
    return {name: value for name, value in settings.items() if value is not None}
