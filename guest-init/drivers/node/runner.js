// Runs cells, and answers each.
//
// User code can be abandoned at any point, along with the promise jobs that were queued behind it.
// So a cell's progress is kept in fields, and moves on by callbacks from the event loop.

'use strict';

const process = require('node:process');
const { setImmediate } = require('node:timers');
const { getSystemErrorMap, types } = require('node:util');
const { MessageChannel } = require('node:worker_threads');
const { FLAGS } = require('./channel.js');
const errors = require('./errors.js');
const interrupts = require('./interrupts.js');
const random = require('./random.js');
const rich = require('./rich.js');
const { Script } = require('./script.js');

const { Number } = globalThis;
/** @type {NodeJS.EventEmitter} */
const events = process;

/** @typedef {import('./channel.js').Request} Request */
/** @typedef {import('./channel.js').Result} Result */
/** @typedef {Pick<import('./channel.js').Channel, 'answer' | 'refuse'>} Asker */

/**
 * @typedef {object} Cell
 * @property {Request} request
 * @property {Asker} asker
 * @property {'running' | 'ending' | 'answered'} stage
 * @property {number} code
 * @property {Result} [result]
 * @property {Script} [script]
 * @property {Function[]} [exitHandlers] Those that have yet to run.
 */

/** There is one in a process, whose signals and uncaught exceptions it takes. */
class Runner {
  /** How many cells have been begun, by which they are named. */
  count = 0;
  /** @type {Cell | undefined} */
  #cell;
  #isInterrupted = false;
  /** Keeps the event loop alive while a notebook cell awaits what may never come. */
  #anchor = new MessageChannel().port1;
  /** @type {[string, (...args: any[]) => void][]} */
  #listeners;
  #scope;
  #surroundings;
  #input;

  /**
   * @param {import('./scope.js').Scope} scope
   * @param {import('./surroundings.js').Surroundings} surroundings
   * @param {import('./streams.js').Input} input
   * @param {string} warmth
   * @param {() => void} ready
   */
  constructor(scope, surroundings, input, warmth, ready) {
    this.#scope = scope;
    this.#surroundings = surroundings;
    this.#input = input;
    this.#listeners = [
      ['SIGINT', interrupts.install((stack) => this.#interrupt(stack), warmth, ready)],
      ['uncaughtException', (error) => this.#uncaught(error)],
      ['beforeExit', () => this.#runDry()],
    ];
    process.exit = (code) => this.#exit(code);
  }

  /** @type {(request: Request, asker: Asker) => void} */
  serve(request, asker) {
    const begin = () => this.#begin({ request, asker, stage: 'running', code: 0 });
    // A stale signal may have come since the event loop last polled, and must be heard first.
    setImmediate(request.flags & FLAGS.STALE_INTERRUPT ? () => setImmediate(begin) : begin);
  }

  /** @param {Cell} cell */
  #begin(cell) {
    const { flags, fileName, directory, args, code } = cell.request;
    if (flags & (FLAGS.RESEED | FLAGS.COPIED)) random.reseed();
    if (flags & FLAGS.STALE_INTERRUPT) this.#isInterrupted = false;
    try {
      this.#surroundings.enter(cell.request);
    } catch (/** @type {any} */ error) {
      const reason = getSystemErrorMap().get(error.errno)?.[1] ?? error.message;
      cell.asker.refuse(`cannot enter ${directory}: ${reason}`);
      return;
    }
    this.#listen();
    this.#input.enter(Boolean(flags & FLAGS.STDIN));
    process.exitCode = undefined;
    this.#cell = cell;
    this.count += 1;
    const name = fileName || `<cell ${this.count}>`;
    const isLive = () => cell.stage === 'running';
    try {
      if (this.#isInterrupted) {
        this.#isInterrupted = false;
        this.#interrupt('');
      } else if (flags & FLAGS.SCRIPT) {
        cell.script = Script.pose(name, args);
        cell.script.run(code, isLive, (error) => this.#throw(error));
      } else {
        this.#anchor.ref();
        const { outcome, isAwaited } = this.#scope.run(code, name, isLive);
        this.#then(cell, outcome, (box) => {
          const show = (/** @type {unknown} */ value) => this.#show(cell, value);
          if (isAwaited) this.#then(cell, box?.[0], show);
          else show(box?.[0]);
        });
      }
    } catch (error) {
      if (cell.script) this.#throw(error);
      else this.#fail(cell, error);
    }
  }

  /** User code may have removed all listeners. */
  #listen() {
    for (const [event, listener] of this.#listeners) {
      if (!events.listeners(event).includes(listener)) events.on(event, listener);
    }
  }

  /**
   * Goes on at once, or when a promise is settled.
   * @template T
   * @param {Cell} cell
   * @param {T | Promise<T>} value
   * @param {(value: T) => void} next
   */
  #then(cell, value, next) {
    if (!types.isPromise(value)) next(value);
    else
      value
        .then((it) => cell.stage === 'running' && next(/** @type {T} */ (it)))
        .catch((error) => this.#fail(cell, error));
  }

  /** @type {(cell: Cell, value: unknown) => void} */
  #show(cell, value) {
    if (value === undefined) this.#end(cell, 0);
    else
      this.#then(cell, rich.formats(value), (data) => this.#end(cell, 0, { type: 'value', data }));
  }

  /** @type {(cell: Cell, error: unknown) => void} */
  #fail(cell, error) {
    if (cell.stage === 'running') this.#end(cell, 1, report(errors.describe(error)));
  }

  /**
   * A script's own handler of uncaught exceptions also gets those of its top level.
   * @param {unknown} error
   */
  #throw(error) {
    process.nextTick(() => events.emit('uncaughtException', error, 'uncaughtException'));
  }

  /** @param {unknown} error */
  #uncaught(error) {
    const cell = this.#cell;
    if (cell?.script && cell.stage === 'running') {
      if (cell.script.listeners('uncaughtException').length === 0) this.#fail(cell, error);
    } else if (events.listenerCount('uncaughtException') === 1) {
      // It may be any cell's, so the running one goes on.
      report(errors.describe(error));
    }
  }

  /** The event loop has nothing left, unless a script's own listener is about to give it more. */
  #runDry() {
    const cell = this.#cell;
    if (!cell?.script) return;
    const { script } = cell;
    script.resume();
    const before = countResources();
    process.nextTick(() => {
      if (countResources() <= before) this.#end(cell, script.code);
    });
  }

  /** @type {(stack: string) => boolean} */
  #interrupt(stack) {
    const cell = this.#cell;
    if (!cell) {
      // The cell that it is meant for has been sent, and has not yet begun.
      this.#isInterrupted = true;
      return true;
    }
    if (cell.stage === 'running' && cell.script?.listeners('SIGINT').length) return false;
    this.#anchor.ref();
    Object.assign(cell, {
      stage: 'ending',
      code: errors.INTERRUPTED,
      result: errors.interruption(stack),
    });
    setImmediate(() => this.#answer(cell));
    return true;
  }

  /** @type {(code: unknown) => never} */
  #exit(code) {
    // Has Node check it.
    if (code !== undefined) process.exitCode = /** @type {number} */ (code);
    const cell = this.#cell;
    if (cell) {
      cell.stage = 'running';
      this.#end(cell, process.exitCode ?? 0, cell.result);
    }
    return interrupts.unwind();
  }

  /** @type {(cell: Cell, code: number | string, result?: Result) => void} */
  #end(cell, code, result) {
    if (cell.stage !== 'running') return;
    cell.stage = 'ending';
    cell.code = Number(code) & 0xff;
    cell.result = result;
    // The promise jobs that the cell queued run first, and its unhandled rejections are reported.
    setImmediate(() => this.#answer(cell));
  }

  /** @param {Cell} cell */
  #answer(cell) {
    if (cell.stage === 'answered') return;
    const isLast = cell.request.flags & FLAGS.LAST;
    if (isLast || cell.script) this.#runExitHandlers(cell, Boolean(isLast));
    if (cell.result?.type === 'error' && cell.result.name === 'Interrupted') report(cell.result);
    cell.script?.end();
    cell.stage = 'answered';
    this.#cell = undefined;
    this.#anchor.unref();
    this.#input.leave();
    this.#listen();
    cell.asker.answer(cell.code, cell.result);
  }

  /** @type {(cell: Cell, isLast: boolean) => void} */
  #runExitHandlers(cell, isLast) {
    // If a handler calls `process.exit`, this is entered again and goes on with the next.
    cell.exitHandlers ??= isLast
      ? events.rawListeners('exit')
      : (cell.script?.listeners('exit') ?? []);
    process.exitCode = cell.code;
    while (cell.exitHandlers.length > 0) {
      try {
        cell.exitHandlers.shift()?.call(process, cell.code);
      } catch (error) {
        report(errors.describe(error));
        process.exitCode ||= 1;
      }
    }
    cell.code = Number(process.exitCode ?? 0) & 0xff;
  }
}

/** @param {Result & {type: 'error'}} result */
function report(result) {
  try {
    process.stderr.write(result.traceback);
  } catch {
    // User code may have closed or replaced the stream.
  }
  return result;
}

/** @returns {number} How many things keep the event loop alive, give or take a constant. */
function countResources() {
  return /** @type {any} */ (process).getActiveResourcesInfo().length;
}

module.exports = { Runner };
