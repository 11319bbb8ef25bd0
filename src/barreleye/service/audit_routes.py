"""The routes of the audit screen. They withhold the results while segments remain to be counted."""

import json
import time
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.exceptions import HTTPException

from barreleye.analytics.audit import (
    MARGIN_SECONDS,
    Audit,
    compute_results,
    iter_audited_lines,
    list_covered_spans,
    read_audits,
    sample_segments,
)
from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.events import Record
from barreleye.errors import BarreleyeError
from barreleye.service.audit_clips import delete_unused_clips
from barreleye.service.dependencies import (
    MAX_TIMESTAMP,
    CameraParameter,
    PathId,
    RowId,
    TimestampField,
    WorkspaceParameter,
)
from barreleye.service.workspace import Workspace
from barreleye.structures.spec import Strict

router = APIRouter()

_SegmentCount = Annotated[int, Field(ge=2, le=200)]


class AuditRequest(Strict):
    """`start` and `end` limit the period of a recording; `hours` is that of a live camera."""

    line_ids: list[RowId] = Field(min_length=1, max_length=100)
    segment_count: _SegmentCount = 20
    segment_seconds: float = Field(30, ge=1, le=300)
    start: TimestampField = 0
    end: TimestampField = MAX_TIMESTAMP
    hours: float = Field(24, gt=0, le=168)


class ExtensionRequest(Strict):
    segment_count: _SegmentCount


class MarksRequest(Strict):
    """The crossings that the user counted, each as [line id, direction, time]."""

    marks: list[tuple[RowId, Literal["in", "out"], TimestampField]] = Field(max_length=2000)


def _plan_audit(workspace: Workspace, camera: StoredCamera) -> tuple[bool, str | None]:
    """Return whether a new audit must record its segments, and why it is impossible, if so."""
    problem = workspace.videos.describe_missing(camera.id)
    if not (problem and workspace.service):
        return False, problem
    return True, None if workspace.media else "With --no-media, no video is recorded for an audit"


@router.get("/api/audits")
def list_audits(workspace: WorkspaceParameter, camera: CameraParameter) -> Record:
    """The camera's audits, the newest first."""
    workspace.open_history(use_cache=False)  # stores a live camera's latest tracks
    is_scheduled, problem = _plan_audit(workspace, camera)
    stored = read_audits(workspace.database, camera.id)
    is_blind = any(s.marks is None and s.clip_start is not None for a in stored for s in a.segments)
    audits = [_serialize_audit(workspace, camera, audit, is_blind) for audit in stored]
    return {"is_scheduled": is_scheduled, "problem": problem, "audits": audits}


def _serialize_audit(
    workspace: Workspace, camera: StoredCamera, audit: Audit, is_blind: bool
) -> Record:
    unmoved_ids = {id for id, *_ in iter_audited_lines(audit, camera)}
    is_final = audit.final_results is not None
    pending = [segment for segment in audit.segments if segment.marks is None]
    results = [] if is_blind else compute_results(workspace.database, camera, audit)
    return {
        "id": audit.id,
        "start": audit.start_time,
        "end": audit.end_time,
        "can_extend": not (is_final or audit.is_scheduled),
        "lines": [
            {
                "id": id,
                "name": camera.shape_names[id],
                "points": points.tolist(),
                "has_moved": id not in unmoved_ids,
            }
            for id, points in audit.lines.items()
        ],
        "counted": [s._asdict() for s in audit.segments if s.marks is not None],
        "pending": [segment._asdict() for segment in pending],
        "results": [
            asdict(result)
            | {"raw_error": result.raw_error, "corrected_error": result.corrected_error}
            for result in results
        ],
    }


@router.post("/api/audits", status_code=204)
def create_audit(
    workspace: WorkspaceParameter, camera: CameraParameter, body: AuditRequest
) -> None:
    """Draw the segments of a new audit."""
    database, (is_scheduled, problem) = workspace.database, _plan_audit(workspace, camera)
    if problem:
        raise BarreleyeError(problem)
    lines = {
        s.id: s.points.tolist() for s in camera.shapes if s.kind == "line" and s.points is not None
    }
    if unknown_ids := set(body.line_ids) - lines.keys():
        raise BarreleyeError(f"the camera has no line with the id {min(unknown_ids)}")
    if is_scheduled:
        spans = [(start := time.time() + MARGIN_SECONDS, start + 3600 * body.hours)]
    else:
        workspace.open_history(use_cache=False)  # stores a live camera's latest coverage
        start = max(body.start, camera.tracks_start_time or 0)
        spans = list_covered_spans(database, camera.id, start, body.end)
    if not spans:
        raise BarreleyeError("no line was counted in this period, so there is nothing to audit")
    segments = sample_segments(spans, body.segment_seconds, body.segment_count)
    with workspace.edit_lock:
        audits = read_audits(database, camera.id)
        if any(s.marks is None for a in audits for s in a.segments):
            raise BarreleyeError("this camera has an unfinished audit; finish or delete it first")
        with database.begin_transaction() as db:
            audit_id = db.execute(
                "INSERT INTO audits SELECT NULL, ?, ?, ?, ?, coalesce(max(id), 0), ?, ?, NULL "
                "FROM event_corrections",
                (
                    *(camera.id, spans[0][0], spans[-1][1], body.segment_seconds, is_scheduled),
                    json.dumps({id: lines[id] for id in body.line_ids}),
                ),
            ).lastrowid
            rows = [(*s[:2], None, None) for s in sorted(segments)] if is_scheduled else segments
            db.executemany(_INSERT_SEGMENT, [(audit_id, *row) for row in rows])


_INSERT_SEGMENT = "INSERT INTO audit_segments VALUES (NULL, ?, ?, ?, ?, ?, NULL)"


def _find_audit(workspace: Workspace, camera: StoredCamera, audit_id: int) -> Audit:
    for audit in read_audits(workspace.database, camera.id):
        if audit.id == audit_id:
            return audit
    raise HTTPException(404, f"the camera has no audit with the id {audit_id}")


@router.post("/api/audits/{audit_id}/segments", status_code=204)
def extend_audit(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    audit_id: PathId,
    body: ExtensionRequest,
) -> None:
    """Draw more segments, which narrows the interval."""
    with workspace.edit_lock:
        audit = _find_audit(workspace, camera, audit_id)
        if audit.is_scheduled or audit.final_results:
            raise BarreleyeError("this audit's period has no more video to sample")
        spans = list_covered_spans(workspace.database, camera.id, audit.start_time, audit.end_time)
        starts = [segment.start_time for segment in audit.segments]
        if not (
            segments := sample_segments(spans, audit.segment_seconds, body.segment_count, starts)
        ):
            raise BarreleyeError("all of this audit's video has been sampled")
        with workspace.database.begin_transaction() as db:
            db.executemany(_INSERT_SEGMENT, [(audit.id, *row) for row in segments])


@router.put("/api/audits/{audit_id}/segments/{segment_id}", status_code=204)
def save_marks(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    audit_id: PathId,
    segment_id: PathId,
    body: MarksRequest,
) -> None:
    """Store the user's count of a segment."""
    with workspace.edit_lock:
        audit = _find_audit(workspace, camera, audit_id)
        segment = next((s for s in audit.segments if s.id == segment_id), None)
        if not segment or segment.clip_start is None or segment.clip_end is None:
            raise HTTPException(404, f"audit {audit_id} has no video for the segment {segment_id}")
        for line_id, _, timestamp in body.marks:
            if line_id not in audit.lines:
                raise BarreleyeError(f"the line with the id {line_id} is not part of this audit")
            if not segment.clip_start - 0.01 <= timestamp <= segment.clip_end + 0.01:
                raise BarreleyeError(f"a mark at {timestamp} lies outside its segment's video")
        marks = json.dumps(body.marks)
        is_open = any(s.marks is None for s in audit.segments)
        if not is_open and marks != json.dumps(segment.marks):
            raise BarreleyeError("this audit is finished, so its counts can no longer be changed")
        with workspace.database.begin_transaction() as db:
            db.execute("UPDATE audit_segments SET marks = ? WHERE id = ?", (marks, segment_id))
        workspace.mark_edited()
        delete_unused_clips(workspace)


@router.delete("/api/audits/{audit_id}", status_code=204)
def delete_audit(workspace: WorkspaceParameter, camera: CameraParameter, audit_id: PathId) -> None:
    """Delete an audit with its counts."""
    with workspace.edit_lock:
        with workspace.database.begin_transaction() as db:
            db.execute("DELETE FROM audits WHERE id = ? AND camera_id = ?", (audit_id, camera.id))
        workspace.mark_edited()
        delete_unused_clips(workspace)
