// A curve and a map, on a canvas. Each drawer returns a function of (positions, values, range, error).
const INK = "#545d68", RULE = "#e4e7eb", BLUE = "#2166ac";

// Round values within a range, each with its label.
function ticks([low, high], count) {
  const least = (high - low) / Math.max(count, 2), power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find(factor => factor * power >= least), found = [];
  for (let k = Math.ceil(low / step - 1e-6); k <= high / step + 1e-6 && found.length < 50; k++)
    found.push([k * step, written(k * step, 10)]);
  return found;
}

// A number to so many significant digits. Unless it `keepsZeros`, those at its end are dropped.
function written(value, digits = 4, keepsZeros = false) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "no value" : value > 0 ? "∞" : "-∞";
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  if (!size) return "0";
  if (size < 1e-4 || size >= 1e7) return rounded.toExponential(keepsZeros ? digits - 1 : undefined).replace("+", "");
  return keepsZeros ? rounded.toFixed(Math.max(0, digits - 1 - Math.floor(Math.log10(size)))) : String(rounded);
}

// A canvas that fills the element, which `paint(pen, width, height, pointer, ...shown)` fills in turn.
function canvasDrawer(element, paint) {
  const canvas = element.appendChild(document.createElement("canvas"));
  let shown, pointer;
  function repaint() {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight], pen = canvas.getContext("2d");
    if (!shown || !width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "13px system-ui, sans-serif";
    paint(pen, width, height, pointer, ...shown);
  }
  canvas.onpointermove = event => { pointer = [event.offsetX, event.offsetY]; repaint(); };
  canvas.onpointerleave = () => { pointer = undefined; repaint(); };
  addEventListener("resize", repaint);
  return (...given) => { shown = given; repaint(); };
}

function label(pen, text, x, y, align, baseline = "middle") {
  Object.assign(pen, { fillStyle: INK, textAlign: align, textBaseline: baseline });
  pen.fillText(text, x, y);
}

function stroke(pen, colour, width, lines) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width, lineJoin: "round" });
  pen.beginPath();
  for (const line of lines) line.forEach(([x, y], i) => i ? pen.lineTo(x, y) : pen.moveTo(x, y));
  pen.stroke();
}

// Draws the axes of a frame, and returns the maps from the two ranges to the canvas.
function drawAxes(pen, [left, top, width, height], across, up, names, isRuled) {
  const x = value => left + width * (value - across[0]) / (across[1] - across[0]);
  const y = value => top + height * (up[1] - value) / (up[1] - up[0]), bottom = top + height;
  for (const [value, text] of ticks(across, width / 70)) {
    stroke(pen, isRuled ? RULE : INK, 1, [[[x(value), isRuled ? top : bottom], [x(value), bottom + 4]]]);
    label(pen, text, x(value), bottom + 7, "center", "top");
  }
  for (const [value, text] of ticks(up, height / 40)) {
    stroke(pen, isRuled ? RULE : INK, 1, [[[left - 4, y(value)], [isRuled ? left + width : left, y(value)]]]);
    label(pen, text, left - 7, y(value), "right");
  }
  label(pen, names[0], left + width / 2, bottom + 25, "center", "top");
  label(pen, names[1], left - 7, top - 10, "right", "bottom");
  return [x, y];
}

function curveDrawer(element, scene) {
  return canvasDrawer(element, (pen, width, height, pointer, [along], values, [low, high], error) => {
    const frame = [72, 26, width - 92, height - 70], margin = (high - low) / 20;
    const [x, y] = drawAxes(pen, frame, scene.bounds[0], [low - margin, high + margin], [scene.title ?? scene.axes[0], ""], true);
    const line = shift => Array.from(values, (value, i) => [x(along[i]), y(value + shift)]);
    pen.save();
    pen.beginPath();
    pen.rect(...frame);
    pen.clip();
    stroke(pen, "transparent", 1, [[...line(error), ...line(-error).reverse()]]);
    pen.fillStyle = BLUE + "33";
    pen.fill();
    stroke(pen, BLUE, 2.5, [line(0)]);
    pen.restore();
    if (!pointer) return;
    const gap = i => Math.abs(x(along[i]) - pointer[0]), near = values.reduce((best, _, i) => gap(i) < gap(best) ? i : best, 0);
    pen.fillStyle = BLUE;
    pen.fillRect(x(along[near]) - 4, y(values[near]) - 4, 8, 8);
    label(pen, `${written(values[near], 5)} at ${written(along[near])}`, width - 20, 12, "right");
  });
}

function gridTriangles(across, up) {
  const corners = [];
  for (let i = 0; i < across - 1; i++)
    for (let node = i * up; node < (i + 1) * up - 1; node++)
      corners.push(node, node + up, node + 1, node + 1, node + up, node + up + 1);
  return corners;
}

// The edges that only one triangle has.
function outlineOf(triangles) {
  const edges = new Map();
  triangles.forEach((a, i) => {
    const b = triangles[i % 3 < 2 ? i + 1 : i - 2], key = Math.min(a, b) * 2 ** 26 + Math.max(a, b);
    if (!edges.delete(key)) edges.set(key, [a, b]);
  });
  return [...edges.values()];
}

// The values at each pixel, linear in each triangle, and NaN elsewhere. Positions are in pixels.
function rasterise(triangles, xs, ys, values, width, height) {
  const image = new Float64Array(width * height).fill(NaN);
  for (let i = 0; i < triangles.length; i += 3) {
    const a = triangles[i], b = triangles[i + 1], c = triangles[i + 2], x = xs[a], y = ys[a];
    const bx = xs[b] - x, by = ys[b] - y, cx = xs[c] - x, cy = ys[c] - y, area = bx * cy - by * cx;
    const left = Math.max(0, Math.ceil(Math.min(x, xs[b], xs[c]))), right = Math.min(width - 1, Math.max(x, xs[b], xs[c]));
    const top = Math.max(0, Math.ceil(Math.min(y, ys[b], ys[c]))), bottom = Math.min(height - 1, Math.max(y, ys[b], ys[c]));
    for (let row = top; row <= bottom; row++) {
      for (let column = left; column <= right; column++) {
        const u = ((column - x) * cy - (row - y) * cx) / area, v = ((row - y) * bx - (column - x) * by) / area;
        if (u > -1e-9 && v > -1e-9 && u + v < 1 + 1e-9)
          image[row * width + column] = values[a] + u * (values[b] - values[a]) + v * (values[c] - values[a]);
      }
    }
  }
  return image;
}

function drawColours(pen, [left, top, width, height], image, columns, [low, high]) {
  const pixels = new ImageData(columns, image.length / columns), words = new Uint32Array(pixels.data.buffer);
  const colours = new Uint32Array(Uint8Array.from(palettes.viridis.flatMap(colour => [...colour, 255])).buffer);
  for (let i = 0; i < image.length; i++)
    if (!Number.isNaN(image[i])) words[i] = colours[Math.max(0, Math.min(255, Math.floor(256 * (image[i] - low) / (high - low))))];
  const sheet = Object.assign(document.createElement("canvas"), { width: pixels.width, height: pixels.height });
  sheet.getContext("2d").putImageData(pixels, 0, 0);
  pen.drawImage(sheet, left, top, width, height);
}

function mapDrawer(element, scene, counts) {
  const triangles = scene.triangles ? unpack(scene.triangles) : gridTriangles(...counts), outline = outlineOf(triangles);
  const [across, up] = scene.bounds, trueRatio = (across[1] - across[0]) / (up[1] - up[0]);
  const ratio = Math.min(Math.max(trueRatio, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO);
  element.style.maxHeight = Math.max(680 / ratio + 70, 220) + "px";
  return canvasDrawer(element, (pen, fullWidth, fullHeight, pointer, positions, values, range) => {
    const room = fullHeight - 70, width = Math.max(1, Math.round(Math.min(fullWidth - 170, room * ratio))), height = Math.max(1, Math.round(width / ratio));
    const left = Math.round((fullWidth - width) / 2) - 20, top = 26 + Math.round((room - height) / 2), frame = [left, top, width, height];
    const [x, y] = drawAxes(pen, frame, across, up, scene.axes, false);
    const xs = Float64Array.from(positions[0], x), ys = Float64Array.from(positions[1], y);
    const image = rasterise(triangles, xs.map(v => v - left - 0.5), ys.map(v => v - top - 0.5), values, width, height);
    drawColours(pen, frame, image, width, range);
    stroke(pen, "#1b1f24", 1, outline.map(edge => edge.map(node => [xs[node], ys[node]])));
    const bar = left + width + 20;
    drawColours(pen, [bar, 26, 14, room], Array.from({ length: 256 }, (_, i) => 255 - i), 1, [0, 256]);
    for (const [value, text] of ticks(range, room / 40))
      label(pen, text, bar + 20, 26 + room * (range[1] - value) / (range[1] - range[0]), "left");
    const [column, row] = pointer ? [Math.floor(pointer[0] - left), Math.floor(pointer[1] - top)] : [-1, -1];
    if (column < 0 || column >= width || !Number.isFinite(image[row * width + column])) return;
    const place = [across[0] + (across[1] - across[0]) * (column + 0.5) / width, up[1] - (up[1] - up[0]) * (row + 0.5) / height];
    label(pen, `${written(image[row * width + column], 5)} at (${place.map(v => written(v, 3)).join(", ")})`, left + width, 12, "right");
  });
}
