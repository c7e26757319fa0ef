// Draws values on a solid with plotly.js, cut open by the sliders x, y and z among `controls`.
// `bounds` hold every shape that it will be given. Returns the function that draws.
function partDrawer(element, controls, solid, axes, bounds) {
  const triangles = unpack(solid.triangles), cells = unpack(solid.cells);
  const surface = [...new Set(triangles)], places = new Map(surface.map((node, place) => [node, place]));

  // A vertex is [x, y, z, value].
  const crossing = (p, q, [axis, at]) => p.map((a, i) => a + (q[i] - a) * (at - p[axis]) / (q[axis] - p[axis]));
  const isKept = (p, [axis, at]) => p[axis] <= at;

  function clip(polygon, plane) {
    return polygon.flatMap((p, i) => {
      const q = polygon[(i + 1) % polygon.length], kept = isKept(p, plane) ? [p] : [];
      return isKept(p, plane) === isKept(q, plane) ? kept : [...kept, crossing(p, q, plane)];
    });
  }

  function section(corners, plane) {
    const near = corners.filter(p => isKept(p, plane)), far = corners.filter(p => !isKept(p, plane));
    const [a, b, c, d] = near.flatMap(p => far.map(q => crossing(p, q, plane)));
    return d ? [a, b, d, c] : [a, b, c];
  }

  function cutOpen(columns, planes) {
    const vertex = node => [columns[0][node], columns[1][node], columns[2][node], columns[3][node]];
    const mesh = { x: [], y: [], z: [], intensity: [], i: [], j: [], k: [] };
    const addVertex = ([x, y, z, value]) => { mesh.x.push(x); mesh.y.push(y); mesh.z.push(z); mesh.intensity.push(value); };
    const addTriangle = (i, j, k) => { mesh.i.push(i); mesh.j.push(j); mesh.k.push(k); };
    const isMissing = p => !Number.isFinite(p[3]);
    function addPolygon(polygon) {
      if (polygon.some(isMissing)) return;
      const first = mesh.x.length;
      polygon.forEach((p, n) => { addVertex(p); if (n > 1) addTriangle(first, first + n - 1, first + n); });
    }
    const vertices = surface.map(vertex), isWhole = vertices.map(p => !isMissing(p) && planes.every(plane => isKept(p, plane)));
    vertices.forEach(p => addVertex(isMissing(p) ? [p[0], p[1], p[2], 0] : p));
    for (let i = 0; i < triangles.length; i += 3) {
      const corners = [places.get(triangles[i]), places.get(triangles[i + 1]), places.get(triangles[i + 2])];
      if (corners.every(c => isWhole[c])) addTriangle(...corners);
      else addPolygon(planes.reduce(clip, corners.map(c => vertices[c])));
    }
    for (const plane of planes) {
      const along = columns[plane[0]], others = planes.filter(other => other !== plane);
      for (let start = 0; start < cells.length; start += solid.cell_nodes) {
        for (const corners of solid.pattern) {
          let kept = 0;
          for (const corner of corners) kept += along[cells[start + corner]] <= plane[1];
          if (kept % 4) addPolygon(others.reduce(clip, section(corners.map(c => vertex(cells[start + c])), plane)));
        }
      }
    }
    return mesh;
  }

  function chosenPlanes() {
    return bounds.flatMap(([low, high], axis) => {
      const slider = controls.querySelector(`[name=${"xyz"[axis]}]`), at = low + (high - low) * slider.value / slider.max;
      slider.nextElementSibling.textContent = slider.value === slider.max ? "whole" : `${axes[axis]} ≤ ${short(at)}`;
      // Just short of it, so that no face of the part lies in the cut.
      return slider.value === slider.max ? [] : [[axis, at - 1e-4 * (high - low)]];
    });
  }

  const lengths = bounds.map(([low, high]) => high - low), diagonal = Math.hypot(...lengths);
  const layout = {
    margin: { l: 0, r: 100, t: 0, b: 0 }, uirevision: "kept",
    scene: { aspectmode: "manual", aspectratio: {}, camera: { eye: { x: 1.2, y: 1.5, z: 0.85 }, center: { x: 0, y: 0, z: -0.15 } } },
  };
  bounds.forEach((range, axis) => {
    layout.scene["xyz"[axis] + "axis"] = { range: range.map((end, i) => end + (i - 0.5) * diagonal / 100), showspikes: false, title: { text: axes[axis] } };
    layout.scene.aspectratio["xyz"[axis]] = 1.5 * (lengths[axis] / diagonal + 0.01);
  });

  return (positions, values, [cmin, cmax], palette) => {
    const part = {
      type: "mesh3d", ...cutOpen([...positions, values], chosenPlanes()), cmin, cmax, flatshading: true,
      colorscale: palettes[palette].map((colour, i) => [i / 255, `rgb(${colour})`]).filter((_, i) => i % 15 === 0),
      colorbar: { len: 0.8, exponentformat: "e" }, hovertemplate: "%{intensity:.5g} at (%{x:.4g}, %{y:.4g}, %{z:.4g})<extra></extra>",
      // The library's tolerances suit sizes near 1, and would leave a small part unlit.
      lighting: { ambient: 0.75, diffuse: 0.35, specular: 0, fresnel: 0, vertexnormalsepsilon: 0, facenormalsepsilon: 0 },
    };
    Plotly.react(element, [part], layout, { displaylogo: false, responsive: true, modeBarButtons: [["orbitRotation", "tableRotation", "pan3d", "resetCameraLastSave3d"]] });
  };
}
