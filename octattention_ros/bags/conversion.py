"""Converts a bag's clouds to frames and back. All other content is copied."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.bag_writer import BagWriter, select_container
from octattention_ros.bags.container_loss import ContainerLossDetector
from octattention_ros.bags.messages import is_cloud_topic
from octattention_ros.bags.process_pool import OrderedProcessPool
from octattention_ros.bags.records import BagStatistics, Message, Record
from octattention_ros.bags.staging import stage_bag
from octattention_ros.bags.topic_selection import (
    TopicNames,
    create_sweep_filter,
    normalise_topic_name,
    require_cloud_topics,
)
from octattention_ros.bags.transcoders import (
    CompressionTranscoder,
    DecompressionTranscoder,
    TopicReport,
    Transcoder,
)
from octattention_ros.settings import DecoderSettings, EncoderSettings, require_value
from octattention_ros.topic_settings import apply_topic_settings, parse_topic_settings


@dataclass
class ConversionReport:
    topics: defaultdict[str, TopicReport] = field(default_factory=lambda: defaultdict(TopicReport))
    damage: list[str] = field(default_factory=list)  # input content that the output lacks
    notes: list[str] = field(default_factory=list)
    input_message_count: int = 0
    input_digest: str = ""  # `BagStatistics.digest` of the input's messages


def compress(
    source: str | os.PathLike,
    target: str | os.PathLike,
    *,
    topics: TopicNames = None,
    topic_settings: str | Iterable[str] | Mapping[str, Mapping[str, Any]] | None = None,
    verify: bool = True,
    container: str | None = None,
    jobs: int = 1,
    overwrite: bool = False,
    progress: bool = False,
    allow_missing_topics: bool = False,
    **settings: Any,
) -> ConversionReport:
    """Write the bag `source` to `target`, with each cloud on `topics` (default: all) encoded.

    `settings` are fields of `EncoderSettings`, which `topic_settings` overrides for single topics.
    `verify` decodes and checks each frame. `container` is a key of `bag_writer.CONTAINERS`. `jobs`
    above 1 starts that many worker processes. A topic name that `source` lacks raises ValueError,
    unless `allow_missing_topics`.
    """
    bag_topics = (bag := BagReader(Path(source))).read_topics()
    is_selected = create_sweep_filter(bag.path, bag_topics, topics, allow_missing_topics)
    shared_settings, overrides = (
        EncoderSettings.from_mapping(settings),
        parse_topic_settings(topic_settings),
    )
    if not allow_missing_topics:
        require_cloud_topics(bag.path, bag_topics, overrides, "topic_settings")
    merged_overrides = defaultdict[str, dict[str, Any]](dict)
    for name, values in overrides.items():
        merged_overrides[normalise_topic_name(name)] |= values
    settings_by_key = apply_topic_settings(shared_settings, merged_overrides, merged_overrides)
    settings_by_topic = {
        topic.name: settings_by_key.get(normalise_topic_name(topic.name), shared_settings)
        for topic in bag_topics
        if is_cloud_topic(topic) and is_selected(topic)
    }
    transcoder = CompressionTranscoder(bag_topics, settings_by_topic, shared_settings.model, verify)
    return _convert_bag(bag, transcoder, Path(target), container, jobs, overwrite, progress)


def decompress(
    source: str | os.PathLike,
    target: str | os.PathLike,
    *,
    topics: TopicNames = None,
    container: str | None = None,
    jobs: int = 1,
    overwrite: bool = False,
    progress: bool = False,
    allow_missing_topics: bool = False,
    **settings: Any,
) -> ConversionReport:
    """Write the bag `source` to `target`, with each frame on `topics` (default: all) decoded.

    `settings` are fields of `DecoderSettings`. The other parameters are those of `compress`.
    """
    bag_topics = (bag := BagReader(Path(source))).read_topics()
    is_selected = create_sweep_filter(bag.path, bag_topics, topics, allow_missing_topics)
    decoder_settings = DecoderSettings.from_mapping(settings)
    transcoder = DecompressionTranscoder(bag, bag_topics, is_selected, decoder_settings)
    return _convert_bag(bag, transcoder, Path(target), container, jobs, overwrite, progress)


def _convert_bag(
    source: BagReader,
    transcoder: Transcoder,
    target: Path,
    container_name: str | None,
    jobs: int,
    overwrite: bool,
    progress: bool,
) -> ConversionReport:
    """Transcode `source` into a staged bag, verify that bag, and move it to `target`."""
    require_value(jobs >= 1, "jobs", "1 or more", jobs)
    container = select_container(source, target, container_name)
    topics, statistics = transcoder.input_topics, BagStatistics()
    loss_detector = ContainerLossDetector(container.storage)
    declared_count = source.metadata.get("message_count")
    path_groups = [[path] for path in source.files] if container.is_directory else [source.files]

    def read_records(paths: list[Path]) -> Iterator[Record]:
        for record in itertools.chain.from_iterable(map(source.read_file, paths)):
            statistics.add(record)
            loss_detector.add_record(record)
            yield record

    with (
        stage_bag(source, target, overwrite) as staged_path,
        closing(OrderedProcessPool(jobs)) as pool,
        tqdm(disable=not progress, total=declared_count, unit=" messages", leave=False) as bar,
    ):
        writer = BagWriter(source, staged_path, container, {topic.encoding for topic in topics})
        for paths in path_groups:
            records = transcoder.transcode_records(read_records(paths), pool)
            writer.write_file(paths[0], _track_progress(records, bar))
        writer.finish()
        if not (statistics.read_errors or any(map(transcoder.converts_topic, topics))):
            writer.copy_source_if_smaller()
        writer.verify(statistics.message_count + transcoder.message_count_delta)

    report = ConversionReport(
        transcoder.topic_reports,
        _list_input_errors(source, statistics) + loss_detector.list_losses(),
        list(transcoder.notes),
        statistics.message_count,
        statistics.digest,
    )
    if not any(map(transcoder.has_input_type, topics)):
        description = transcoder.input_description
        report.notes.append(f"No {description} topic was found, so nothing was converted.")
    undefined_types = {topic.type for topic in writer.topics if topic.type and not topic.definition}
    if undefined_types:
        report.notes.append(f"the input has no definition of {', '.join(sorted(undefined_types))}")
    return report


def _track_progress(records: Iterable[Record], progress_bar: tqdm) -> Iterator[Record]:
    for record in records:
        if isinstance(record, Message):
            progress_bar.update()
        yield record


def _list_input_errors(source: BagReader, statistics: BagStatistics) -> list[str]:
    """Return why `statistics`, of all records that were read, may not cover all of `source`."""
    errors = source.read_errors + statistics.read_errors
    declared_count, read_count = source.metadata.get("message_count", 0), statistics.message_count
    if read_count < declared_count:
        errors.append(f"its message_count is {declared_count:,}, but {read_count:,} were read")
    if source.has_changed():
        errors.append("it changed during the conversion, as during a recording")
    return errors
