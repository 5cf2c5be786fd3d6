// Lays a graph out in rows, from its inputs at the top to its outputs at the bottom.
"use strict";
const BOX = { width: 150, height: 38 }, ROW_PITCH = 62, GAP = 14;
// An edge keeps a place in each row that it crosses. One longer than this goes by the margin.
const LONGEST_THREADED = 80;

// Models may list their layers in any order.
function runningOrder(nodes) {
  const waiting = new Map(nodes.map((node) => [node, node.sources.length]));
  const order = nodes.filter((node) => !node.sources.length);
  for (const node of order)
    for (const reader of node.readers) if (waiting.set(reader, waiting.get(reader) - 1).get(reader) === 0) order.push(reader);
  return order;
}

// Puts each item as near to its `x` as its neighbours allow: those that collide move as a block.
function spread(row) {
  row.sort((a, b) => a.x - b.x);
  const blocks = [];
  let offset = 0;
  for (const item of row) {
    item.offset = offset + item.width / 2;
    offset += item.width + GAP;
    const block = { sum: item.x - item.offset, count: 1 };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).count > block.sum / block.count) {
      const { sum, count } = blocks.pop();
      block.sum += sum;
      block.count += count;
    }
    blocks.push(block);
  }
  let next = 0;
  for (const { sum, count } of blocks)
    for (const item of row.slice(next, (next += count))) item.x = sum / count + item.offset;
}

// Gives each node the `x` and `y` of its centre. Returns the nodes by row, the edges and the bounds.
function layOut(nodes) {
  for (const node of nodes) Object.assign(node, { readers: [], above: [], rank: 0, width: BOX.width });
  for (const node of nodes) for (const source of node.sources) source.readers.push(node);
  const order = runningOrder(nodes), rows = [], edges = [];
  for (const node of order) node.rank = node.sources.reduce((rank, source) => Math.max(rank, source.rank + 1), 0);
  // What only prepares a weight or an input sinks to where it is first read.
  for (const node of order) node.isFeeder = node.sources.length < 2 && node.sources.every((source) => source.isFeeder);
  for (const node of order.reverse())
    if (node.isFeeder && node.readers.length)
      node.rank = node.readers.reduce((rank, reader) => Math.min(rank, reader.rank - 1), Infinity);
  for (const node of nodes) (rows[node.rank] ??= []).push(node);
  for (const from of order) {
    const trunk = [from]; // shared by all that read this node
    for (const to of from.readers) {
      const span = to.rank - from.rank, isThreaded = span > 0 && span <= LONGEST_THREADED;
      while (isThreaded && trunk.length < span) {
        const place = { width: 0, above: [trunk.at(-1)] };
        (rows[from.rank + trunk.length] ??= []).push(place);
        trunk.push(place);
      }
      if (isThreaded) to.above.push(trunk[span - 1]);
      edges.push({ from, to, through: isThreaded ? trunk.slice(1, span) : null });
    }
  }
  let left = 0, right = 0;
  rows.forEach((row, rank) => {
    for (const item of row) {
      // The pull to the middle keeps a long network from drifting sideways.
      item.x = (0.9 * item.above.reduce((sum, { x }) => sum + x, 0)) / (item.above.length || 1);
      item.y = rank * ROW_PITCH;
    }
    spread(row);
    left = Math.min(left, row[0].x - BOX.width);
    right = Math.max(right, row.at(-1).x + BOX.width);
  });
  return { rows: rows.map((row) => row.filter((item) => item.width)), edges, left, right, bottom: (rows.length - 1) * ROW_PITCH };
}
