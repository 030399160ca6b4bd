// The standard streams.
//
// Node's own queue what a full pipe will not take, which would put it after a child's output or
// the cell's end, and they stay stuck if an interrupt lands in a write. These keep no state.

'use strict';

const { Buffer } = require('node:buffer');
const fs = require('node:fs');
const net = require('node:net');
const process = require('node:process');
const { Readable, Writable } = require('node:stream');
const { writeAll } = require('./channel.js');

const { O_NONBLOCK, O_RDONLY } = fs.constants;

class Output extends Writable {
  #wait;

  /**
   * @param {number} descriptor
   * @param {() => void} wait Is called on both sides of a write.
   */
  constructor(descriptor, wait) {
    super();
    this.fd = descriptor;
    // Keeps `pipe` from ending it.
    this._isStdio = true;
    this.#wait = wait;
  }

  /** @type {(chunk: any, encoding?: any, callback?: any) => boolean} */
  write(chunk, encoding, callback) {
    const [coding, done] =
      typeof encoding === 'function' ? [undefined, encoding] : [encoding, callback];
    const bytes = typeof chunk === 'string' ? Buffer.from(chunk, coding) : chunk;
    // Has Node raise its usual error.
    if (!(bytes instanceof Uint8Array)) return super.write(chunk);
    this.#wait();
    writeAll(this.fd, bytes);
    this.#wait();
    if (done) process.nextTick(done, null);
    return true;
  }

  /**
   * Later cells need the stream, so it only claims to have finished.
   * @type {(...args: any[]) => this}
   */
  end(...args) {
    if (typeof args.at(-1) === 'function') this.once('finish', args.pop());
    if (args[0] !== undefined && args[0] !== null) this.write(args[0], args[1]);
    process.nextTick(() => ['finish', 'close'].map((event) => this.emit(event)));
    return this;
  }

  destroy() {
    return this;
  }
}

/** Gives each cell a `process.stdin` of its own, if it asks for one. */
class Input {
  /** Never read: it keeps the pipe within reach if a cell closes descriptor 0. */
  #path = `/proc/self/fd/${fs.openSync('/proc/self/fd/0', O_RDONLY)}`;
  #hasInput = false;
  /** @type {Readable | undefined} */
  #stream;

  constructor() {
    define('stdin', () => {
      this.#stream ??= Object.assign(this.#open(), { fd: 0 });
      return this.#stream;
    });
  }

  /** @param {boolean} hasInput */
  enter(hasInput) {
    this.#forget();
    this.#hasInput = hasInput;
  }

  leave() {
    this.enter(false);
    try {
      fs.fstatSync(0);
    } catch {
      // A new descriptor is the lowest that is free.
      fs.openSync(this.#path, O_RDONLY);
    }
  }

  #open() {
    if (!this.#hasInput) return Readable.from([], { objectMode: false });
    // Opened anew, so that descriptor 0 stays blocking for `readFileSync` and for children.
    const fd = fs.openSync(this.#path, O_RDONLY | O_NONBLOCK);
    return new net.Socket({ fd, readable: true, writable: false });
  }

  #forget() {
    this.#stream?.destroy();
    this.#stream = undefined;
  }
}

/**
 * Must come before anything is printed, since `console` keeps the streams that it first finds.
 * @param {() => void} wait Returns once init has taken in all that was written.
 */
function install(wait) {
  const stdout = new Output(1, () => {});
  const stderr = new Output(2, wait);
  define('stdout', () => stdout);
  define('stderr', () => stderr);
  return new Input();
}

/** @type {(name: string, get: () => unknown) => void} */
function define(name, get) {
  Object.defineProperty(process, name, { get, configurable: true, enumerable: true });
}

module.exports = { Input, install };
