// Evaluates `model` whenever a control moves, and shows what it gives.
const panel = document.querySelector("#sliders"), find = selector => panel.querySelector(selector);
const STEPS = 1000;

function joined(tables) {
  const all = new Float64Array(tables.reduce((size, table) => size + table.length, 0));
  tables.reduce((start, table) => { all.set(table, start); return start + table.length; }, 0);
  return all;
}

const run = model(joined(sliders.tables.map(unpack))), lines = scene.lines?.map(unpack);

// Each coordinate of every point. A grid's last axis varies fastest.
const still = !scene.is_grid ? lines : lines?.map((line, axis) => {
  const product = some => some.reduce((size, each) => size * each.length, 1), later = product(lines.slice(axis + 1));
  return Float64Array.from({ length: product(lines) }, (_, i) => line[Math.floor(i / later) % line.length]);
});

// From inputs by name to results by name. Fields and coordinates are flat arrays, and the rest numbers.
function answer(inputs) {
  const arrays = run(sliders.takes.map(name => [inputs[name]]));
  const results = sliders.gives.map((name, k) => [name, arrays[k].length > 1 ? arrays[k].slice() : arrays[k][0]]);
  return Object.fromEntries([...results, ...(still ?? []).map((line, k) => [scene.axes[k], line])]);
}
window.surrogate = answer;

const controls = sliders.controls.map(({ name, low, high, logarithmic }, k) => {
  const [box, slider] = panel.querySelectorAll(".control")[k].querySelectorAll("input");
  const [scale, unscale] = logarithmic ? [Math.log, Math.exp] : [Number, Number];
  const exact = step => unscale(scale(low) + (scale(high) - scale(low)) * step / STEPS);
  const control = { name, low, high, value: low };
  // The shortest number that belongs to this step.
  control.at = step => {
    if (step % STEPS === 0) return step ? high : low;
    const value = exact(step), slack = (exact(step + 1) - value) / 2;
    for (let digits = 1; ; digits++) {
      const rounded = Math.abs(value) < slack ? 0 : Number(value.toPrecision(digits));
      if (Math.abs(rounded - value) <= slack || digits > 16) return rounded;
    }
  };
  control.moveTo = step => {
    control.value = control.at(slider.value = step);
    box.value = written(control.value, 15);
    box.setCustomValidity("");
  };
  slider.oninput = () => control.moveTo(Number(slider.value));
  box.oninput = () => {
    const value = box.value.trim() ? Number(box.value.replace("−", "-")) : NaN;
    box.setCustomValidity(Number.isFinite(value) ? "" : "Type a number, such as 0.25 or 2.5e-3.");
    if (!Number.isFinite(value)) return;
    control.value = value;
    slider.value = STEPS * (scale(Math.max(value, low)) - scale(low)) / (scale(high) - scale(low));
  };
  return control;
});

function plotDrawer() {
  if (scene.axes.length === 1) return curveDrawer(find(".plot"), scene);
  if (scene.axes.length === 2) return mapDrawer(find(".plot"), scene, lines?.map(line => line.length));
  const drawPart = partDrawer(find(".plot"), find(".cuts"), scene.solid, scene.axes, scene.bounds);
  return (positions, values, range) => drawPart(positions, values, range, "viridis");
}

// A value to the second digit of its error. With no error, it has five digits of `size`.
function toItsError(value, error, size = value) {
  const place = number => Math.floor(Math.log10(Math.abs(number)));
  const last = error > 0 ? Math.max(place(error) - 1, place(size) - 6) : place(size) - 4, digits = place(value) - last + 1;
  if (!Number.isFinite(digits)) return written(value);
  return digits < 1 && value !== size ? "0" : written(value, Math.max(digits, 2), true);
}

function rangeOf(values, range = [Infinity, -Infinity]) {
  let [low, high] = range;
  for (const value of values) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

function sizeOf(result) {
  const [low, high] = rangeOf(result.length ? result : [result]);
  return Math.max(-low, high, 0);
}

// A field that is uniform, but for rounding, still needs a scale.
function widened([low, high]) {
  if (!(low <= high)) return [0, 1];
  const least = 1e-6 * Math.max(-low, high) || 1;
  return high - low < least ? [low - least, high + least] : [low, high];
}

function verdict(isTrusted) {
  if (find(":invalid")) return "A box does not hold a number, so its last number is used.";
  if (isTrusted) return "Trusted: these inputs are within what the model was trained for.";
  const outside = controls.filter(({ value, low, high }) => value < low || value > high).map(({ name }) => name);
  const reason = outside.length ? `${outside.join(" and ")} ${outside.length > 1 ? "are" : "is"} out of range` : "these inputs are unlike those of training";
  return `Not trusted: ${reason}. No error can be stated, and the answer may be far off.`;
}

const draw = plotDrawer(), kept = new Map(), time = controls.find(({ name }) => name === "t");
const chosen = () => Object.fromEntries(controls.map(({ name, value }) => [name, value]));
let latest, latestKey;

function keepScales(results) {
  if (results.trusted) for (const name of sliders.fields) kept.set(name, rangeOf(results[name], kept.get(name)));
}

function show() {
  const key = String(controls.map(({ value }) => value));
  if (key !== latestKey) [latest, latestKey] = [answer(chosen()), key];
  // The page's tables are rounded to float32, so it claims no more than six digits.
  const errorOf = name => Math.max(latest[name + "_error"], 1e-6 * sizeOf(latest[name]));
  const stated = (name, words) =>
    sliders.unbounded.includes(name) ? "unbounded" : Number.isNaN(errorOf(name)) ? "no stated error" : words + written(errorOf(name), 2, true);
  panel.classList.toggle("untrusted", !latest.trusted || Boolean(find(":invalid")));
  find(".verdict").textContent = verdict(latest.trusted);
  panel.querySelectorAll(".outputs div").forEach((card, k) => {
    const name = sliders.outputs[k];
    card.querySelector("b").textContent = toItsError(latest[name], errorOf(name));
    card.querySelector("small").textContent = stated(name, "± ");
  });
  const name = sliders.fields[find("[name=field]").selectedIndex], values = latest[name], own = rangeOf(values);
  const ends = own.map(end => toItsError(end, (own[1] - own[0]) / 100, sizeOf(own))).join(" to ");
  find(".summary").textContent = own[0] <= own[1] ? `${name}: ${ends}; ${stated(name, "root mean square error ")}` : `${name} has no value`;
  if (!find("[name=keep]").checked) kept.clear();
  keepScales(latest);
  draw(scene.axes.map(axis => latest[axis]), values, widened(rangeOf(own, kept.get(name))), errorOf(name));
}

// A part starts cut in half if its surface shows little of the field.
function resetCuts() {
  const values = answer(chosen())[sliders.fields[find("[name=field]").selectedIndex]];
  const [low, high] = rangeOf(values), outside = rangeOf(Array.from(unpack(scene.solid.triangles), node => values[node]));
  for (const cut of panel.querySelectorAll(".cuts input")) cut.value = cut.max;
  if (outside[1] - outside[0] < (high - low) / 4) find(".cuts input").value /= 2;
}

function reset() {
  controls.forEach(control => control.moveTo(STEPS / 2));
  if (scene.solid) resetCuts();
  kept.clear();
  // With a scale of its own at each moment, a field that only grows or decays would look still.
  find("[name=keep]").checked = Boolean(time) || scene.axes.length === 1;
  if (time) for (const t of [time.low, time.high]) keepScales(answer({ ...chosen(), t }));
  show();
}

// A slider may fire more often than the answer can be found and drawn.
let isDue = false;
panel.oninput = () => {
  if (!isDue) setTimeout(() => { isDue = false; show(); });
  isDue = true;
};
find("[name=reset]").onclick = reset;
reset();
