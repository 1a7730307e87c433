// A drawing is a list of strokes, and a stroke a list of points [x, y] in the unit square.

export const SIDE = 20;

// Centred and scaled, so that neither its place on the pad nor its size matters.
export function fitted(drawing) {
  const [xs, ys] = [0, 1].map((axis) => drawing.flat().map((point) => point[axis]));
  const [left, right, top, bottom] = [xs, ys].flatMap((at) => [Math.min(...at), Math.max(...at)]);
  const scale = 0.7 / Math.max(right - left, bottom - top, 0.1);
  const [x0, y0] = [(left + right) / 2, (top + bottom) / 2];
  return moved(drawing, (x, y) => [0.5 + (x - x0) * scale, 0.5 + (y - y0) * scale]);
}

// As another hand might have drawn it. This is how a few examples suffice.
export function distorted(drawing) {
  const [a, b, c, d, e, f] = Array.from({ length: 6 }, () => (Math.random() - 0.5) / 2);
  const bent = moved(drawing, (x, y) => [
    x + a * x + b * y + e * (y - 0.5) ** 2,
    y + c * x + d * y + f * (x - 0.5) ** 2,
  ]);
  const [dx, dy] = [Math.random() - 0.5, Math.random() - 0.5];
  return moved(fitted(bent), (x, y) => [x + dx / 10, y + dy / 10]);
}

// A tensor of images. A pixel's ink falls off with its distance from the nearest stroke.
export function images(drawings) {
  const data = new Float32Array(drawings.length * SIDE * SIDE);
  drawings.forEach((drawing, n) => {
    for (const [x, y] of drawing.flatMap(closelySpaced)) {
      for (let i = Math.max(Math.floor(y) - 1, 0); i < Math.min(y + 1, SIDE); i++) {
        for (let j = Math.max(Math.floor(x) - 1, 0); j < Math.min(x + 1, SIDE); j++) {
          const at = (n * SIDE + i) * SIDE + j;
          data[at] = Math.max(data[at], 1 - ((j + 0.5 - x) ** 2 + (i + 0.5 - y) ** 2) / 2);
        }
      }
    }
  });
  return { data, dims: [drawings.length, 1, SIDE, SIDE] };
}

// In the canvas's own colour, and with a width relative to its own.
export function paint(canvas, drawing, width) {
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.strokeStyle = getComputedStyle(canvas).color;
  pen.lineWidth = width * canvas.width;
  pen.lineCap = pen.lineJoin = "round";
  for (const stroke of moved(drawing, (x, y) => [x * canvas.width, y * canvas.height])) {
    pen.moveTo(stroke[0][0] - 0.1, stroke[0][1]); // so that a dot shows
    for (const point of stroke) pen.lineTo(...point);
  }
  pen.stroke();
}

function moved(drawing, move) {
  return drawing.map((stroke) => stroke.map((point) => move(...point)));
}

// In pixels, and half a pixel apart at most.
function closelySpaced(stroke) {
  const points = [];
  stroke.forEach(([x, y], i) => {
    const [dx, dy] = i ? [stroke[i - 1][0] - x, stroke[i - 1][1] - y] : [0, 0];
    const count = Math.ceil(2 * SIDE * Math.hypot(dx, dy)) || 1;
    for (let k = 0; k < count; k++) {
      points.push([SIDE * (x + (dx * k) / count), SIDE * (y + (dy * k) / count)]);
    }
  });
  return points;
}
