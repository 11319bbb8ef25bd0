// A camera's live image, with its objects and shapes in an SVG overlay.

import { callApi, html, sleep, svg } from "./dom.js";

const MAX_FPS = 10;
// The previews that are being polled. Each one waits in proportion to the others' number, so that they
// take little CPU time from the detector on a busy server.
const activePreviews = new Set();
const DELAY_PER_PREVIEW = 3; // in durations of a request

/** Added to each request for a frame. In `review`, its `time` selects the stored frame. */
export const frameQuery = {};

export const formatPath = (points, closed) => `M${points.join("L")}${closed ? "Z" : ""}`;

export const computeCenter = (points) =>
  [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);

/** Return an arrow on a line's middle segment that points `in`: to the right of the line's direction. */
export function createArrow(points) {
  const index = Math.floor((points.length - 2) / 2);
  const [a, b] = [points[index], points[index + 1]];
  const [x, y] = computeCenter([a, b]);
  const angle = Math.atan2(b[1] - a[1], b[0] - a[0]);
  const transform = `translate(${x} ${y}) rotate(${(angle * 180) / Math.PI})`;
  return svg(
    "g",
    { class: "arrow" },
    svg("path", { d: "M-1.5,0V13H-6L0,23L6,13H1.5V0Z", transform }),
    svg("text", { x: x - 32 * Math.sin(angle), y: y + 32 * Math.cos(angle) }, "in"),
  );
}

/** Return a text label, clamped to an image `width` pixels wide. */
export function createLabel([x, y], text, width) {
  const short = text.length > 40 ? `${text.slice(0, 39)}…` : text;
  const margin = Math.min(3.4 * short.length + 2, width / 2);
  return svg("text", { x: Math.max(margin, Math.min(x, width - margin)), y: Math.max(y, 9) }, short);
}

/** Return a path with a dark outer stroke, which is visible on any background. */
export const createStrokedPath = (d) => [svg("path", { class: "edge", d }), svg("path", { d })];

/** Return the position just above the topmost of `points`. */
export function getLabelAnchor(points) {
  const [x, y] = points.reduce((a, b) => (b[1] < a[1] ? b : a));
  return [x, y - 10];
}

/** Return a label centered in a polygon, or null if it does not fit and would overlap its neighbors. */
export function createShapeLabel(points, text, width) {
  const [extentX, extentY] = [0, 1].map((axis) => Math.max(...points.map((p) => p[axis])) - Math.min(...points.map((p) => p[axis])));
  return extentX > 7.5 * text.length && extentY > 12 ? createLabel(computeCenter(points), text, width) : null;
}

export class Preview {
  /** `query()` returns the camera and view to request, or a falsy value to pause. */
  constructor(query, { showShapes = true } = {}) {
    this.query = query;
    this.showShapes = showShapes;
    this.counts = null;
    this.fps = MAX_FPS;
    this.image = html("img", { alt: "", draggable: "false" });
    this.overlay = svg("svg", { class: "overlay", "aria-hidden": "true" });
    this.notice = html("p", { class: "notice", hidden: true });
    this.element = html("div", { class: "preview" }, this.image, this.overlay, this.notice);
    new IntersectionObserver((entries) => (this.visible = entries.at(-1).isIntersecting)).observe(this.element);
    new ResizeObserver(() => this.drawOverlay()).observe(this.element);
    this.pollFrames();
  }

  /** One request at a time: a slow link gets fewer frames, and never old ones. */
  async pollFrames() {
    for (;;) {
      const startTime = performance.now();
      const query = this.visible && !document.hidden && this.query();
      if (query) activePreviews.add(this);
      else activePreviews.delete(this);
      if (query) await this.fetchFrame(query).catch(() => sleep(1));
      const duration = (performance.now() - startTime) / 1000;
      const delay = query ? Math.min(1, DELAY_PER_PREVIEW * (activePreviews.size - 1) * duration) : 0;
      const period = 1 / Math.min(MAX_FPS, Math.max(2, 1.3 * this.fps));
      await sleep(Math.max(period - duration, delay));
    }
  }

  async fetchFrame(query) {
    const width = Math.ceil(this.element.clientWidth * Math.min(devicePixelRatio, 2)) || 640;
    const key = JSON.stringify([query, width]);
    const after = key === this.key ? this.frame.id : "";
    const frame = await callApi("frame", { ...frameQuery, ...query, width, after });
    if (!frame) return;
    // Decoded first, so that the image and its polygons change together.
    const image = html("img", { alt: "", draggable: "false", src: frame.image });
    await image.decode();
    this.image.replaceWith(image);
    Object.assign(this, { image, frame, key });
    this.element.style.setProperty("--aspect", frame.size[0] / frame.size[1]);
    this.drawOverlay();
  }

  clear() {
    this.image.removeAttribute("src");
    this.key = null;
  }

  /** Dim the image under `text`, to show that it is out of date. A falsy `text` undoes that. */
  setNotice(text) {
    this.notice.hidden = !text;
    this.notice.textContent = text ?? "";
    this.element.classList.toggle("stale", Boolean(text));
  }

  drawOverlay() {
    if (!this.frame) return;
    const width = this.element.clientWidth;
    const scale = width / this.frame.size[0];
    const scalePoints = (points) => points.map(([x, y]) => [x * scale, y * scale]);
    const shapes = this.showShapes ? this.frame.shapes : [];
    this.overlay.replaceChildren(
      ...this.frame.objects.map((object) => {
        const paths = object.paths.map(scalePoints);
        const [foot] = object.foot ? scalePoints([object.foot]) : [];
        const xs = paths[0].map(([x]) => x);
        const name = Math.max(...xs) - Math.min(...xs) < 45 ? `${object.track}` : `${object.label} ${object.track}`;
        return svg(
          "g",
          { class: "object", color: object.colour },
          createStrokedPath(paths.map((path) => formatPath(path)).join("")),
          foot && svg("circle", { cx: foot[0], cy: foot[1], r: 2.5 }),
          this.showShapes && createLabel(getLabelAnchor(paths[0]), name, width),
        );
      }),
      ...shapes.map((shape) => this.drawShape(shape, shape.paths.map(scalePoints), width)),
    );
  }

  drawShape({ kind, name, whole }, paths, width) {
    const count = this.counts?.[kind]?.[name];
    const [longest] = paths;
    const state = kind === "bays" ? count : count?.over && "over";
    const label = {
      lines: () => createLabel(getLabelAnchor(longest), count?.in != null ? `${name}: ${count.in} in, ${count.out} out` : name, width),
      zones: () => createLabel(getLabelAnchor(longest), `${name}: ${count?.occupancy ?? "?"}`, width),
      bays: () => createShapeLabel(longest, name, width),
      mask: () => null,
    }[kind]();
    return svg(
      "g",
      { class: `shape ${kind} ${state || ""} ${whole ? "" : "cut"}` },
      createStrokedPath(paths.map((path) => formatPath(path, whole && kind !== "lines")).join("")),
      kind === "lines" && createArrow(longest),
      label,
    );
  }
}
