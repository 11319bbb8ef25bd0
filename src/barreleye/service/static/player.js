// A player for stored video, drawn from chunks of JPEG frames, with tracks and shapes over it.

import { callApi, html, svg } from "./dom.js";
import { createArrow, createLabel, createStrokedPath, formatPath, getLabelAnchor } from "./preview.js";
import { findCamera, formatTime, workspace } from "./screens.js";

const MAX_CHUNKS = 16;
const PREFETCH_SECONDS = 2; // of playing time
const TRAIL_SECONDS = 2;
const FLASH_SECONDS = 0.6; // for which a line is marked after it counts
const STEP_SECONDS = 0.1; // between the frames of tracks that have no video
const EPSILON = 0.002;
const MAX_ZOOM = 4;
const MIN_LABELED_WIDTH = 14; // screen pixels; the labels of smaller objects would cover each other

/** Return the entry of `key`, whose `promise` is `load(entry)`. One that fails is not kept. */
function getCached(cache, key, load) {
  if (!cache.has(key)) {
    const entry = {};
    entry.promise = load(entry);
    entry.promise.catch(() => cache.get(key) === entry && cache.delete(key));
    cache.set(key, entry);
    if (cache.size > MAX_CHUNKS) cache.delete(cache.keys().next().value);
  }
  return cache.get(key);
}

/** Return a track's [time, x, y, width] at `time`, or null if it is not in view then. */
function interpolatePoint(points, time) {
  const index = points.findIndex(([pointTime]) => pointTime >= time - 0.011);
  if (index < 0 || (index === 0 && points[0][0] > time + 0.011)) return null;
  const [before, after] = [points[Math.max(index - 1, 0)], points[index]];
  const fraction = Math.min((time - before[0]) / (after[0] - before[0] || 1), 1);
  return before.map((value, column) => value + fraction * (after[column] - value));
}

/**
 * Fires "change" for each new frame, and when it pauses or plays.
 *
 * `frame` is { time, size, hasImage }. `layer` is an SVG in frame pixels, for other scripts.
 */
export class Player extends EventTarget {
  camera = null;
  shapes = [];
  frame = null;
  focus = null;
  isPaused = true;
  range = [0, 0];
  #chunks = new Map();
  #annotations = new Map();
  #chunk = null;
  #drawn = null; // the annotations of `#chunk`
  #time = 0; // the playhead, at or after `frame.time`
  #stopTime = Infinity;
  #requestId = 0; // a seek or a pause abandons the requests before it
  #lastFetch = null;
  #zoom = 1;
  #isZoomManual = false;

  /** Without `showTracks`, no result is requested from the server. */
  constructor({ showTracks }) {
    super();
    this.showTracks = showTracks;
    this.canvas = html("canvas");
    this.overlay = svg("svg", { class: "overlay", "aria-hidden": "true" });
    this.layer = svg("svg", { class: "overlay frame-layer", preserveAspectRatio: "none" });
    this.stage = html("div", { class: "stage" }, this.canvas, this.overlay, this.layer);
    this.viewport = html("div", { class: "viewport" }, this.stage);
    this.notice = html("p", { class: "player-notice", role: "status", hidden: true });
    const createButton = (text, label, onclick) => html("button", { "aria-label": label, title: label, onclick }, text);
    this.playButton = createButton("▶", "Play", () => this.toggle());
    this.slider = html("input", { type: "range", step: "any", "aria-label": "Time", oninput: () => this.#scrub() });
    this.ticks = svg("svg", { class: "ticks", "aria-hidden": "true" });
    this.clock = html("button", { class: "clock", title: "Go to a time", onclick: () => this.#askForTime() });
    const speeds = [0.25, 0.5, 1, 2, 4].map((value) => html("option", { value, selected: value === 1 }, `${value}×`));
    this.speed = html("select", { "aria-label": "Speed", onchange: () => this.speed.blur() }, speeds);
    this.zoomButtons = [
      createButton("−", "Zoom out", () => this.#changeZoom(-1)),
      createButton("+", "Zoom in", () => this.#changeZoom(1)),
    ];
    const stepButtons = [
      createButton("‹", "Previous frame", () => this.step(-1)),
      this.playButton,
      createButton("›", "Next frame", () => this.step(1)),
    ];
    const controls = html(
      "div",
      { class: "controls" },
      html("div", { class: "timeline" }, this.ticks, this.slider),
      html("div", { class: "switch transport" }, stepButtons),
      this.clock,
      this.speed,
      html("div", { class: "switch" }, this.zoomButtons),
    );
    this.element = html("div", { class: "player" }, html("div", { class: "screen" }, this.viewport), controls, this.notice);
    new ResizeObserver(() => this.drawOverlay()).observe(this.stage);
    this.viewport.addEventListener("pointermove", (event) => {
      if (event.pointerType === "mouse" && event.buttons === 1) this.viewport.scrollBy(-event.movementX, -event.movementY);
    });
    this.#setZoom(1);
  }

  /** Show `range`, as [start, end], of the camera `name`. Call `seek` or `play` next. */
  open(name, range, shapes) {
    if (name !== this.camera) {
      this.pause();
      [this.frame, this.#chunk] = [null, null];
      this.background = new Image();
      this.background.src = `api/review/background.jpg?${new URLSearchParams({ camera: name })}`;
    }
    Object.assign(this, { camera: name, range, shapes, size: findCamera(name).size });
    // The slider is relative, since it keeps too few digits for a Unix time.
    this.slider.max = range[1] - range[0];
    this.element.style.setProperty("--aspect", this.size[0] / this.size[1]);
    this.#chunks.clear();
    this.#annotations.clear();
  }

  /** Fetch the tracks and events again, after a correction or a new drawing. */
  async reload() {
    this.#annotations.clear();
    if (this.isPaused && this.frame && !this.isPinned) await this.seek(this.#time);
  }

  setMarks(times) {
    const toPercent = (time) => `${(100 * (time - this.range[0])) / (this.range[1] - this.range[0])}%`;
    this.ticks.replaceChildren(...times.map((time) => svg("line", { x1: toPercent(time), x2: toPercent(time), y2: "100%" })));
  }

  /** Highlight the track of `event`, or none. An image that is shown reduced is zoomed in on it. */
  setFocus(event) {
    this.focus = event;
    const isReduced = this.stage.clientWidth / this.#zoom < 0.8 * this.size?.[0];
    this.#setZoom(this.#isZoomManual ? this.#zoom : event?.foot && isReduced ? 2 : 1, event?.foot);
    this.drawOverlay();
  }

  #changeZoom(step) {
    this.#isZoomManual = true;
    this.#setZoom(this.#zoom + step, this.focus?.foot);
    if (this.isPaused && !this.isPinned) this.seek(this.#time); // at the new resolution
  }

  /** Zoom around `center`, in frame pixels; by default the middle of the view. */
  #setZoom(factor, center) {
    const { viewport } = this;
    const x = center ? center[0] / this.size[0] : (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
    const y = center ? center[1] / this.size[1] : (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
    this.#zoom = factor;
    this.stage.style.setProperty("--zoom", this.#zoom);
    viewport.scrollTo(x * viewport.scrollWidth - viewport.clientWidth / 2, y * viewport.scrollHeight - viewport.clientHeight / 2);
    this.zoomButtons[0].disabled = this.#zoom <= 1;
    this.zoomButtons[1].disabled = this.#zoom >= MAX_ZOOM;
  }

  toPoint({ clientX, clientY }) {
    const box = this.stage.getBoundingClientRect();
    return [((clientX - box.x) / box.width) * this.frame.size[0], ((clientY - box.y) / box.height) * this.frame.size[1]];
  }

  get #width() {
    return Math.min(Math.ceil(this.stage.clientWidth * Math.min(devicePixelRatio, 2)) || 640, this.size[0]);
  }

  /** Return the chunk at `time` and its annotations. */
  #fetchChunk(time) {
    const start = Math.floor((time + EPSILON) / workspace.chunk_seconds) * workspace.chunk_seconds;
    const [query, width] = [{ camera: this.camera, start }, this.#width];
    const entry = getCached(this.#chunks, `${start} ${width}`, async (entry) => {
      // One at a time, so that the server decodes on instead of seeking.
      await Promise.allSettled([this.#lastFetch]);
      if (entry.requestId !== this.#requestId) throw new Error("the chunk is no longer needed");
      return { start, ...(await callApi("review/chunk", { ...query, width }, { timeout: 120 })) };
    });
    if (entry.requestId == null) this.#lastFetch = Promise.allSettled([this.#lastFetch, entry.promise]).then(() => {});
    entry.requestId = this.#requestId;
    const annotations = this.showTracks ? getCached(this.#annotations, start, () => callApi("review/annotations", query)).promise : null;
    return Promise.all([entry.promise, annotations]);
  }

  /** Load the video from `start` to `end` in the background, until the next seek. */
  prefetch(start, end) {
    for (let time = start; time < end + workspace.chunk_seconds; time += workspace.chunk_seconds) {
      this.#fetchChunk(this.#clampTime(Math.min(time, end))).catch(() => {});
    }
  }

  /** Show the frame at `time`. Return false if that failed, or another request came meanwhile. */
  async #show(time, requestId) {
    try {
      const [chunk, annotations] = await this.#fetchChunk(time);
      const isCovered = chunk.covered.some(([start, end]) => time >= start - EPSILON && time <= end + EPSILON);
      const frame = isCovered ? (chunk.frames.findLast((other) => other.time <= time + EPSILON) ?? chunk.frames[0]) : null;
      if (frame && frame === this.shownFrame && chunk === this.#chunk && !this.isPaused) return requestId === this.#requestId;
      const image = frame && Object.assign(new Image(), { src: frame.image });
      await (image ?? this.background).decode().catch(() => {});
      if (requestId !== this.#requestId) return false;
      [this.#chunk, this.#drawn, this.shownFrame, this.isPinned] = [chunk, annotations, frame, false];
      this.#draw(image, frame?.time ?? time, frame?.size, isCovered ? (frame ? null : chunk.problem) : "No video was counted at this time.");
      return true;
    } catch (error) {
      if (requestId !== this.#requestId) return false;
      this.pause();
      this.#setNotice(error.status ? `The video cannot be shown: ${error.message}.` : "The server does not respond.");
      return false;
    }
  }

  #setNotice(text) {
    Object.assign(this.notice, { hidden: !text, textContent: text ?? "" });
  }

  #draw(image, time, size = this.size, notice = null) {
    const source = image ?? (this.background.naturalWidth ? this.background : null);
    Object.assign(this.canvas, { width: source?.naturalWidth ?? 1, height: source?.naturalHeight ?? 1 });
    if (source) this.canvas.getContext("2d").drawImage(source, 0, 0);
    this.canvas.classList.toggle("backdrop", !image);
    this.frame = { time, size, hasImage: Boolean(image) };
    this.layer.setAttribute("viewBox", `0 0 ${size.join(" ")}`);
    this.#setNotice(notice);
    this.clock.textContent = formatTime(time, { decimals: 1 });
    if (!this.isScrubbing) this.slider.value = time - this.range[0];
    this.drawOverlay();
    this.dispatchEvent(new Event("change"));
  }

  /** Show a live camera's latest frame, which the server keeps under its timestamp. */
  async showLatest() {
    this.pause();
    const requestId = this.#requestId;
    const frame = await callApi("review/latest", { camera: this.camera, width: this.size[0] }, { method: "POST" });
    const image = Object.assign(new Image(), { src: frame.image });
    await image.decode();
    if (requestId !== this.#requestId) return;
    [this.#chunk, this.#drawn, this.#time, this.isPinned] = [null, null, frame.time, true];
    this.#draw(image, frame.time, frame.size);
  }

  #clampTime = (time) => Math.max(this.range[0], Math.min(time, this.range[1] - 2 * EPSILON));

  /** Pause at `time`. */
  async seek(time) {
    this.pause();
    this.#time = this.#clampTime(time);
    await this.#show(this.#time, this.#requestId);
  }

  #askForTime() {
    if (!this.frame) return;
    this.pause();
    const shown = formatTime(this.frame.time);
    const parseSeconds = (text) => /^(\d+):([0-5]\d)(?::([0-5]\d))?$/.exec(text)?.slice(1).reduce((sum, part) => 60 * sum + Number(part ?? 0), 0);
    const text = prompt("Go to the time, as HH:MM:SS", shown)?.trim();
    if (text && parseSeconds(text) == null) return this.#setNotice(`Expected a time such as ${shown}, got ${text}.`);
    const shift = parseSeconds(text) - parseSeconds(shown);
    // A period of under a day can span midnight.
    const times = [0, 86400, -86400].map((days) => Math.floor(this.frame.time) + shift + days);
    if (text) this.seek(times.find((time) => time >= this.range[0] && time <= this.range[1]) ?? times[0]);
  }

  /** Follow the slider with one request at a time. */
  async #scrub() {
    if (this.isScrubbing) return;
    this.isScrubbing = true;
    for (let value = null; value !== this.slider.valueAsNumber; ) await this.seek(this.range[0] + (value = this.slider.valueAsNumber));
    this.isScrubbing = false;
  }

  /** Pause one frame on, or back if `direction` is -1. */
  async step(direction) {
    if (!this.frame) return;
    const { time, hasImage } = this.frame;
    if (direction < 0) return this.seek(time - (hasImage ? 3 * EPSILON : STEP_SECONDS));
    const next = this.#chunk?.frames.find((frame) => frame.time > time + EPSILON);
    if (next || !hasImage || !this.#chunk) return this.seek(next?.time ?? time + STEP_SECONDS);
    const { start, next: nextSegment, covered } = this.#chunk;
    const end = start + workspace.chunk_seconds;
    await this.seek(covered.at(-1)[1] > end + workspace.chunk_seconds || nextSegment == null ? end : Math.max(end, nextSegment));
    const following = this.frame.time === time && this.#chunk.frames.find((frame) => frame.time > time + EPSILON);
    if (following) await this.seek(following.time);
  }

  #setPaused(isPaused) {
    this.isPaused = isPaused;
    this.playButton.textContent = isPaused ? "▶" : "❚❚";
    this.playButton.ariaLabel = this.playButton.title = isPaused ? "Play" : "Pause";
    if (this.frame) this.dispatchEvent(new Event("change"));
  }

  pause() {
    this.#requestId++;
    if (!this.isPaused) this.#setPaused(true);
  }

  toggle() {
    // `pause` abandons the pending request, which would leave the player without a first frame.
    if (!this.isPaused) return this.frame ? this.pause() : this.seek(this.#time);
    return this.play(this.isAtEnd ? this.range[0] : this.#time);
  }

  get isAtEnd() {
    return this.#time >= this.#clampTime(Infinity);
  }

  /** Play from `start` to `stop`. Resolves to whether it got there uninterrupted. */
  async play(start = this.#time, stop = Infinity) {
    const requestId = ++this.#requestId;
    [this.#time, this.#stopTime] = [this.#clampTime(start), this.#clampTime(stop)];
    this.#setPaused(false);
    let lastTick = null;
    while (await this.#show(this.#time, requestId)) {
      if (this.#time >= this.#stopTime) {
        this.pause();
        return true;
      }
      const speed = Number(this.speed.value);
      this.prefetch(this.#time, Math.min(this.#time + PREFETCH_SECONDS * speed, this.#stopTime));
      const tick = await new Promise(requestAnimationFrame);
      if (requestId !== this.#requestId) break;
      // A stall delays the video and skips none of it, since a skipped crossing would go uncounted.
      let time = this.#time + Math.min((tick - (lastTick ?? tick)) / 1000, 0.1) * speed;
      if (!this.#chunk.covered.length) time = Math.max(time, this.#chunk.next ?? Infinity);
      [this.#time, lastTick] = [Math.min(time, this.#stopTime), tick];
    }
    return false;
  }

  /** Handle space and the left and right arrows. Return whether `event` was one of them. */
  handleKey({ key, shiftKey }) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (key === " ") this.toggle();
    else if (direction && shiftKey) this.seek(this.#time + 5 * direction);
    else if (direction) this.step(direction);
    return key === " " || Boolean(direction);
  }

  drawOverlay() {
    if (!this.frame || !this.stage.clientWidth) return;
    const width = this.stage.clientWidth;
    const toScreen = ([x, y]) => [(x * width) / this.size[0], (y * width) / this.size[0]];
    const { time } = this.frame;
    const { tracks = [], events = [] } = this.#drawn ?? {};
    const recentEvents = events.filter((event) => time >= event.time - EPSILON && time < event.time + FLASH_SECONDS);
    const drawShape = ({ id, kind = "line", name, points }) => {
      const screenPoints = points.map(toScreen);
      const state = recentEvents.some((event) => event.shape_id === id) ? "counting" : "";
      return svg(
        "g",
        { class: `shape ${kind}s ${state}` },
        createStrokedPath(formatPath(screenPoints, kind !== "line")),
        kind === "line" && createArrow(screenPoints),
        kind !== "bay" && createLabel(getLabelAnchor(screenPoints), name, width),
      );
    };
    const drawTrack = ({ track, label, color, points }) => {
      const point = interpolatePoint(points, time);
      if (!point) return [];
      const [x, y] = toScreen(point.slice(1));
      const trail = points.filter(([pointTime]) => pointTime < time && pointTime > time - TRAIL_SECONDS);
      const isFocus = track === this.focus?.track;
      const [objectWidth] = toScreen([point[3], 0]);
      const radius = Math.max(1.3 * objectWidth, 20);
      return svg(
        "g",
        { class: `object ${isFocus ? "focus" : this.focus ? "dimmed" : ""}`, color: isFocus ? "#fff" : color },
        createStrokedPath(formatPath([...trail.map((trailPoint) => toScreen(trailPoint.slice(1))), [x, y]])),
        svg("circle", { cx: x, cy: y, r: 3.5 }),
        isFocus && ["edge", "ring"].map((name) => svg("circle", { class: name, cx: x, cy: y, r: radius })),
        (isFocus || (!this.focus && objectWidth > MIN_LABELED_WIDTH)) && createLabel([x, y + (isFocus ? radius + 10 : 13)], `${label} ${track}`, width),
      );
    };
    this.overlay.replaceChildren(...this.shapes.map(drawShape), ...tracks.flatMap(drawTrack));
  }
}

/** Call `handler` for a key that is not meant for a field, a dialog or the browser; it returns whether it used the key. */
export function bindKeys(element, handler) {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("select, textarea, input:not([type=range], [type=checkbox])");
    if (element.hidden || isTyping || event.altKey || document.querySelector("dialog[open]")) return;
    if ((event.ctrlKey || event.metaKey) && event.key !== "z") return;
    // Space activates a button that was reached by keyboard, and not one that was merely clicked.
    if (event.key === " " && event.target.matches("button, a, summary, [type=checkbox]") && isTabbing) return;
    if (handler(event)) event.preventDefault();
  });
}

let isTabbing = false;
addEventListener("keyup", (event) => (isTabbing ||= event.key === "Tab"));
addEventListener("pointerdown", () => (isTabbing = false));
