// The sockets to keiki-init. `src/driver.rs` describes what travels on them.

'use strict';

const { Buffer } = require('node:buffer');
const { readSync, writeSync } = require('node:fs');
const net = require('node:net');
const process = require('node:process');
const { shielded } = require('./interrupts.js');

const { stringify } = JSON;
const { reallyExit } = /** @type {any} */ (process);

const FLAGS = { SCRIPT: 1, LAST: 2, RESEED: 4, STALE_INTERRUPT: 8, STDIN: 16, COPIED: 32 };
const EXIT = 0x90;
const FAILED = 0x91;
const RESULTS = 0xa3;

const REQUEST_HEADER_BYTES = 24;
const FRAME_HEADER_BYTES = 12;
const MAX_DATA_BYTES = 256 << 10;
const MAX_MESSAGE_LENGTH = 4096;
const CHANNEL = 3;
const BARRIER = 4;

/**
 * @typedef {object} Request
 * @property {number} flags
 * @property {string} fileName
 * @property {string} directory
 * @property {string} env Each entry ends in NUL.
 * @property {string} args Each entry ends in NUL.
 * @property {string} code
 */

/**
 * @typedef {{type: 'value' | 'display', data: Record<string, string>}
 *   | {type: 'error', name: string, value: string, traceback: string}} Result
 */

const token = Buffer.alloc(1);

/** Receives cells, and sends one answer to each. */
class Channel {
  /** Whether a cell is running. */
  isOpen = false;
  #socket;

  /** @param {(request: Request) => void} serve Is not called again until its cell is answered. */
  constructor(serve) {
    const header = Buffer.alloc(REQUEST_HEADER_BYTES);
    const callback = (/** @type {number} */ length) => {
      const request = readRequest(header, length);
      this.isOpen = true;
      serve(request);
      // Pauses the socket, which then neither blocks in a read nor keeps the event loop alive.
      return false;
    };
    const options = { fd: CHANNEL, onread: { buffer: header, callback } };
    this.#socket = new net.Socket(options);
    /** @type {any} */ (this.#socket)._handle.setBlocking(true);
    this.#socket.on('end', () => reallyExit(0)).on('error', () => reallyExit(1));
  }

  /**
   * Sends a result in mid-cell, ahead of any later output. Between cells it is dropped.
   * @param {Result} result
   */
  send(result) {
    if (!this.isOpen) return;
    shielded(() => writeAll(CHANNEL, Buffer.concat(resultFrames(result))));
    this.wait();
  }

  /** Returns once init has taken in all that was written. */
  wait() {
    if (!this.isOpen) return;
    shielded(() => {
      writeSync(BARRIER, token);
      readSync(BARRIER, token);
    });
  }

  /**
   * @param {number} code
   * @param {Result} [result]
   */
  answer(code, result) {
    const exit = frame(EXIT, Buffer.from(code ? [0x10, ...varint(code)] : []));
    this.#close(result ? Buffer.concat([...resultFrames(result), exit]) : exit);
  }

  /** @param {string} message Why a cell could not start. */
  refuse(message) {
    const text = Buffer.from(message.slice(0, MAX_MESSAGE_LENGTH));
    this.#close(frame(FAILED, Buffer.from([0x12, ...varint(text.length), ...text])));
  }

  /** @param {Buffer} frames */
  #close(frames) {
    this.isOpen = false;
    this.#socket.resume();
    writeAll(CHANNEL, frames);
  }
}

/**
 * @param {Buffer} header
 * @param {number} length How much of the header has come.
 * @returns {Request}
 */
function readRequest(header, length) {
  readAll(header, length);
  const sizes = [4, 8, 12, 16, 20].map((at) => header.readUInt32LE(at));
  const body = Buffer.allocUnsafe(sizes.reduce((sum, size) => sum + size));
  readAll(body, 0);
  let end = 0;
  const [fileName, directory, env, args, code] = sizes.map((size) => {
    end += size;
    return body.toString('utf8', end - size, end);
  });
  return { flags: header.readUInt32LE(0), fileName, directory, env, args, code };
}

/** @type {(buffer: Buffer, start: number) => void} */
function readAll(buffer, start) {
  for (let at = start; at < buffer.length; ) {
    const length = readSync(CHANNEL, buffer, at, buffer.length - at, null);
    if (length === 0) reallyExit(0);
    at += length;
  }
}

const nap = new Int32Array(new SharedArrayBuffer(4));

/** @type {(descriptor: number, bytes: Uint8Array) => void} */
function writeAll(descriptor, bytes) {
  for (let at = 0; at < bytes.length; ) {
    try {
      at += writeSync(descriptor, bytes, at);
    } catch (error) {
      // A child that shares the pipe may have made it non-blocking, as Node itself does.
      if (/** @type {any} */ (error).code !== 'EAGAIN') throw error;
      Atomics.wait(nap, 0, 0, 1);
    }
  }
}

/** @param {Result} result */
function resultFrames(result) {
  // Strict JSON parsers refuse a lone surrogate, even as an escape.
  const text = stringify(result).replace(/\\\\|\\ud[89a-f]../g, (it) =>
    it[1] === 'u' ? `\\${it}` : it,
  );
  const line = Buffer.from(`${text}\n`);
  const frames = [];
  for (let at = 0; at < line.length; at += MAX_DATA_BYTES) {
    frames.push(frame(RESULTS, line.subarray(at, at + MAX_DATA_BYTES)));
  }
  return frames;
}

/** @type {(kind: number, payload: Buffer) => Buffer} */
function frame(kind, payload) {
  const bytes = Buffer.allocUnsafe(FRAME_HEADER_BYTES + payload.length);
  bytes.writeUInt32LE(payload.length, 0);
  bytes.writeUInt32LE(kind, 4);
  bytes.writeUInt32LE(0, 8);
  bytes.set(payload, FRAME_HEADER_BYTES);
  return bytes;
}

/** @type {(number: number) => number[]} */
function varint(number) {
  return number < 0x80 ? [number] : [(number & 0x7f) | 0x80, ...varint(number >> 7)];
}

module.exports = { CHANNEL, Channel, FLAGS, writeAll };
