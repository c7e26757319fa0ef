// Reads what packing.py writes.
function unpack([code, text, blockSize, scales]) {
  const types = { u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, f4: Float32Array, f8: Float64Array };
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  const numbers = new types[code](bytes.buffer);
  if (!blockSize) return numbers;
  const pairs = unpack(scales), values = new Float64Array(numbers.length);
  for (let i = 0; i < values.length; i++) {
    const block = 2 * Math.floor(i / blockSize);
    values[i] = pairs[block] + pairs[block + 1] * numbers[i];
  }
  return values;
}

const short = value => Number(value.toPrecision(4));
