// Gives each copy of the interpreter random numbers of its own.
//
// `addon.js` has OpenSSL draw from the kernel, which init has reseeded. That leaves V8's generator,
// which cannot be seeded again and so is replaced, and two caches in Node, which are bypassed.

'use strict';

const crypto = require('node:crypto');
const process = require('node:process');
const addon = require('./addon.js');

const { randomFillSync, randomInt } = crypto;
const { imul } = Math;

// Made from a buffer, so that it lies outside the heap and never moves.
const isStale = new Uint8Array(new ArrayBuffer(1));
const state = new Int32Array(4);
const draw = new DataView(new ArrayBuffer(8));

/** Must come before any other module can keep one of the functions that it replaces. */
function install() {
  addon.load(isStale);
  reseed();
  Math.random = random;
  const uncached = { disableEntropyCache: true };
  for (const [name, original] of Object.entries(Object.getOwnPropertyDescriptors(crypto))) {
    if (name.startsWith('randomUUID'))
      Object.assign(crypto, { [name]: () => original.value(uncached) });
  }
  Object.getPrototypeOf(crypto.webcrypto).randomUUID = crypto.randomUUID;
  Object.assign(crypto, { randomInt: freshInt });
}

/** Takes effect at the next draw, so a cell that makes none pays nothing. */
function reseed() {
  isStale[0] = 1;
}

function random() {
  if (isStale[0] !== 0) {
    isStale[0] = 0;
    randomFillSync(state);
  }
  return ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
}

/** Blackman and Vigna's xoshiro128**. */
function next() {
  const a = state[0];
  const b = state[1];
  const c = state[2] ^ a;
  const d = state[3] ^ b;
  state[0] = a ^ d;
  state[1] = b ^ c;
  state[2] = c ^ (b << 9);
  state[3] = (d << 11) | (d >>> 21);
  const product = imul(b, 5);
  return imul((product << 7) | (product >>> 25), 9);
}

/** @param {any[]} args Those of `crypto.randomInt`. */
function freshInt(...args) {
  const callback = typeof args.at(-1) === 'function' ? args.pop() : undefined;
  // Only for its checks of the arguments.
  Reflect.apply(randomInt, crypto, args);
  const [min, max] = args[1] === undefined ? [0, args[0]] : args;
  // Draws past the last whole multiple of the range would favour its low end.
  const limit = 2 ** 48 - (2 ** 48 % (max - min));
  let number;
  do {
    randomFillSync(draw);
    number = draw.getUint16(0) * 2 ** 32 + draw.getUint32(2);
  } while (number >= limit);
  const result = min + (number % (max - min));
  return callback ? process.nextTick(callback, undefined, result) : result;
}

module.exports = { install, reseed };
