"""Sinks, which consume frame results and write them to the outputs."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from barreleye.media.drawing import draw_objects
from barreleye.media.sources import Source
from barreleye.pipeline.outputs import DETECTIONS, Outputs
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.stream import StreamItem
from barreleye.pipeline.timeline import Gap, SourceEnd
from barreleye.threads import WriterThread


class Sink:
    """The base class of result consumers.

    `names` lists the files that the sink will write, so that conflicts are rejected before any
    processing. `draws` is true if it renders images or video; sinks then run on a writer thread.
    """

    names: Sequence[Path] = ()
    draws = False

    def write(self, result: FrameResult) -> None:
        """Consume the result of one frame."""
        raise NotImplementedError

    def finish_source(self, source: Source) -> None:
        """Handle the end of the file `source`."""

    def handle_gap(self, gap: Gap) -> None:
        """Handle the start of a period without usable video."""

    def close(self) -> None:
        """Finalize the output after the last frame of all sources."""


class JsonlSink(Sink):
    """Writes one JSON line per frame."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self.names = outputs, [DETECTIONS]

    def write(self, result: FrameResult) -> None:
        self._outputs.write_line(DETECTIONS, result.to_json())


class MediaSink(Sink):
    """Writes an annotated image or video per source."""

    draws = True

    def __init__(self, outputs: Outputs, sources: Sequence[Source]) -> None:
        self._outputs, self._sources = outputs, {source.name: source for source in sources}
        self.names = [source.output for source in sources]

    def write(self, result: FrameResult) -> None:
        assert result.image is not None
        source, image = self._sources[result.source], draw_objects(result.image, result.objects)
        if source.kind == "image":
            self._outputs.write_image(source.output, image)
        else:
            self._outputs.write_video_frame(source.output, image, result.time or 0)

    def finish_source(self, source: Source) -> None:
        self._outputs.close_file(source.output)


def write_all(results: Iterable[StreamItem], sinks: Sequence[Sink]) -> None:
    """Pass each result to every sink, then close the sinks.

    If a sink draws, writing runs on a separate thread, concurrently with the next frame's
    inference.
    """

    def dispatch_item(item: StreamItem) -> None:
        for sink in sinks:
            if isinstance(item, SourceEnd):
                sink.finish_source(item.source)
            elif isinstance(item, Gap):
                sink.handle_gap(item)
            else:
                sink.write(item)

    with closing(WriterThread()) as writer:
        run_task = writer if any(sink.draws for sink in sinks) else operator.call
        for item in results:
            run_task(partial(dispatch_item, item))
    for sink in sinks:
        sink.close()
