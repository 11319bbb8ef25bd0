-- Format 2. Times are seconds from 1970 in UTC, or from the first frame of an undated recording.
-- Coordinates are pixels of the camera's reference frame: the first frame that it ever sent.

CREATE TABLE cameras (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    source TEXT,  -- redacted; identifies a camera that was renamed in the rig
    width INTEGER,  -- of the reference frame
    height INTEGER,
    archive_end REAL,  -- earlier counts are final: the tracks were pruned, or the camera moved
    background BLOB  -- JPEG; NULL with --no-media
);

CREATE TABLE shapes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    camera_id INTEGER NOT NULL REFERENCES cameras,
    kind TEXT NOT NULL,  -- line, zone or bay
    name TEXT NOT NULL,
    points TEXT,  -- JSON; NULL until a shape of format 1 is matched to the rig
    start_time REAL,  -- its counts are unknown before this; NULL if they are all known
    position INTEGER  -- its order in the rig; NULL if it was deleted
);

-- A frame size, with the lens and pose in use.
CREATE TABLE views (
    id INTEGER PRIMARY KEY,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    calibration TEXT NOT NULL,  -- JSON, as `camera` in detections.jsonl
    UNIQUE (width, height, calibration)
);

-- Coverage: a run of frames with one source and view, or a gap.
CREATE TABLE segments (
    camera_id INTEGER NOT NULL REFERENCES cameras,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    status TEXT NOT NULL,  -- ok, low_frame_rate, or the reason for a gap
    source TEXT,
    time_offset REAL,  -- a timestamp minus this is the time within the source
    frame_offset INTEGER,  -- a path's frame index minus this is the frame within the source
    view_id INTEGER REFERENCES views,
    UNIQUE (camera_id, start_time, status)
);
CREATE INDEX segments_by_end ON segments (camera_id, end_time, start_time);

CREATE TABLE tracks (
    id INTEGER PRIMARY KEY,
    camera_id INTEGER NOT NULL REFERENCES cameras,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    number INTEGER NOT NULL,  -- the id that users see, which cameras can share
    label TEXT NOT NULL,
    state INTEGER NOT NULL,  -- 0 active, 1 lost, 2 still in view when the video ended
    is_resumed INTEGER NOT NULL,  -- its first zone entry was counted before a restart
    score REAL,  -- the mean of its detections
    speed REAL,  -- its median while moving, in meters per second
    path BLOB NOT NULL,  -- see `encode_path` in analytics/paths.py
    UNIQUE (camera_id, start_time, number)
);
CREATE INDEX long_tracks ON tracks (camera_id, end_time, start_time)
    WHERE end_time - start_time > 300;
CREATE INDEX active_tracks ON tracks (camera_id) WHERE state = 0;

-- A bay has each state until its next row.
CREATE TABLE bay_states (
    shape_id INTEGER NOT NULL REFERENCES shapes,
    time REAL NOT NULL,
    state TEXT NOT NULL,  -- taken, free or unknown
    evidence TEXT NOT NULL,  -- tracks or classifier
    is_event INTEGER NOT NULL,  -- 0 if the state was merely established, as after an edit
    track_number INTEGER,
    label TEXT,
    frame REAL,
    x REAL,
    y REAL,
    dwell REAL
);
CREATE INDEX bay_states_by_time ON bay_states (shape_id, time);

-- Archived counts are final; the others are a cache of a recount. A missing row is 0 where there
-- is coverage, except for the peak of all bays, which is then unknown.
CREATE TABLE counts (
    camera_id INTEGER NOT NULL REFERENCES cameras,
    is_archived INTEGER NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    shape_id INTEGER NOT NULL,  -- 0 for the peak of all bays
    direction TEXT NOT NULL,  -- in, out, enter, leave, taken, freed, movement or peak
    origin_id INTEGER NOT NULL,  -- the zone that a movement came from; otherwise 0
    label TEXT NOT NULL,
    value INTEGER NOT NULL,
    PRIMARY KEY (camera_id, is_archived, start_time, end_time, shape_id, direction, origin_id, label)
) WITHOUT ROWID;

-- The 15-minute blocks whose cached counts are stale. A block that is queued again gets a new id.
CREATE TABLE recount_queue (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    camera_id INTEGER NOT NULL REFERENCES cameras,
    start_time INTEGER NOT NULL,
    UNIQUE (camera_id, start_time)
);

-- The published events. No recount changes these, so they never decrease.
CREATE TABLE totals (
    shape_id INTEGER NOT NULL REFERENCES shapes,
    direction TEXT NOT NULL,
    label TEXT NOT NULL,
    value INTEGER NOT NULL,
    PRIMARY KEY (shape_id, direction, label)
) WITHOUT ROWID;

-- The heat map, dwell times and speeds of an archived day.
CREATE TABLE summaries (
    camera_id INTEGER NOT NULL REFERENCES cameras,
    start_time REAL NOT NULL,
    histograms BLOB NOT NULL,  -- see analytics/summaries.py
    PRIMARY KEY (camera_id, start_time)
);

-- What a user entered. It never expires.
CREATE TABLE corrections (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,  -- site_occupancy
    subject TEXT NOT NULL,  -- the site's name
    time REAL NOT NULL,
    value TEXT NOT NULL  -- JSON
);
CREATE INDEX corrections_by_time ON corrections (kind, time);

-- `events` is the feed of what was published, and `state` has JSON values by key.
ALTER TABLE pictures RENAME TO snapshots;
-- An event's age is measured from `time - clock_offset`, which excludes steps of the clock.
ALTER TABLE events ADD COLUMN clock_offset REAL NOT NULL DEFAULT 0;
DROP INDEX events_by_time;
CREATE INDEX events_by_age ON events (time - clock_offset);
