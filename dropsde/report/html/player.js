// Plays each grid of moving points, and lets the reader scrub through its snapshots.
for (const player of document.querySelectorAll(".player")) {
  const { label, unit, scenes } = JSON.parse(player.dataset.motion);
  const [button, slider, clock, grid] = ["button", "input", "output", ".scenes"].map(
    (part) => player.querySelector(part));
  const frames = Math.max(...scenes.map((scene) => scene.times.length));
  const side = 300;
  const toPixels = (x, y) => [(1 + x) * side / 2, (1 - y) * side / 2];
  let timer = null;

  for (const scene of scenes) {
    const bytes = Uint8Array.from(atob(scene.points), (letter) => letter.charCodeAt(0));
    const values = new DataView(bytes.buffer);
    scene.at = (frame, point) => toPixels(...[0, 2].map(
      (offset) => values.getInt16(4 * (frame * scene.count + point) + offset, true) / unit));
    const panel = grid.appendChild(document.createElement("div"));
    panel.style.gridArea = `${scene.row + 1} / ${scene.column + 1}`;
    const canvas = panel.appendChild(document.createElement("canvas"));
    canvas.width = canvas.height = side;
    panel.appendChild(document.createElement("div")).textContent = scene.titles;
    scene.clock = panel.appendChild(document.createElement("div"));
    scene.clock.className = "clock";
    scene.pen = canvas.getContext("2d");
  }

  function stroke(pen, colour, width, lines) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: width });
    pen.beginPath();
    for (const [first, ...rest] of lines) {
      pen.moveTo(...first);
      rest.forEach((point) => pen.lineTo(...point));
    }
    pen.stroke();
  }

  function draw(scene, share) {
    const { pen, at, count } = scene;
    const frame = Math.round(share * (scene.times.length - 1));
    const points = scene.times.length ? [...Array(count).keys()] : [];
    scene.clock.textContent = points.length
      ? `${label} ${Number(scene.times[frame].toPrecision(4))}` : "";
    const [origin, ...tips] = scene.rays.map((point) => toPixels(...point));
    pen.fillStyle = scene.is_baseline ? "#f4f5f7" : "white";
    pen.fillRect(0, 0, side, side);
    stroke(pen, "#7f9cbd88", 1, points.map(
      (point) => Array.from({ length: frame + 1 }, (_, earlier) => at(earlier, point))));
    stroke(pen, "#d1342f", 1.5, tips.map((tip) => [origin, tip]));
    pen.fillStyle = "#14213d";
    for (const point of points) {
      pen.beginPath();
      pen.arc(...at(frame, point), 4, 0, 2 * Math.PI);
      pen.fill();
    }
  }

  function show(frame) {
    slider.value = frame;
    scenes.forEach((scene) => draw(scene, frame / Math.max(1, slider.max)));
    // Runs of different lengths share no time, and then only the panels show theirs.
    const times = new Set(scenes.map((scene) => scene.clock.textContent));
    clock.value = times.size === 1 ? [...times][0] : `frame ${frame + 1} of ${frames}`;
  }

  function pause() {
    timer = clearInterval(timer);
    button.textContent = "Play";
  }

  function play() {
    if (slider.value === slider.max) show(0);
    button.textContent = "Pause";
    timer = setInterval(() => (slider.value === slider.max ? pause() : show(+slider.value + 1)), 80);
  }

  slider.max = Math.max(0, frames - 1);
  button.onclick = () => (timer ? pause() : play());
  slider.oninput = () => { pause(); show(+slider.value); };
  show(+slider.max);
  player.hidden = false;
}
