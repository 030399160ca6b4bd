// Runs a file as `node FILE ARGS` would, in a process that goes on afterwards.

'use strict';

const fs = require('node:fs');
const Module = /** @type {any} */ (require('node:module'));
const path = require('node:path');
const process = require('node:process');
const vm = require('node:vm');
const { compile } = require('./compiler.js');
const { setAside } = require('./leftovers.js');
const { evaluate, gate, loaderAt, moduleAt } = require('./scope.js');

const { JSON } = globalThis;
/** @type {NodeJS.EventEmitter} */
const events = process;

const COMMONJS_NAMES = ['exports', 'require', 'module', '__filename', '__dirname'];
/** A script's listeners for these end with it. */
const EVENTS = ['beforeExit', 'exit', 'SIGINT', 'uncaughtException', 'unhandledRejection'];
/** Node's exit code for a top-level `await` that nothing will ever settle. */
const UNSETTLED = 13;

/** One run of a script. */
class Script {
  #older = EVENTS.flatMap((event) => events.rawListeners(event));
  #leftovers = setAside();
  #isAwaiting = false;
  #file;

  /** @type {(name: string, args: string) => Script} */
  static pose(name, args) {
    const script = new Script(path.resolve(name));
    process.argv = [process.execPath, script.#file, ...args.split('\0').slice(0, -1)];
    return script;
  }

  /** @param {string} file */
  constructor(file) {
    this.#file = file;
  }

  /**
   * @param {string} code
   * @param {() => boolean} isLive Whether the script is still running.
   * @param {(error: unknown) => void} fail Takes the rejection of an ES module.
   */
  run(code, isLive, fail) {
    const file = fs.existsSync(this.#file) ? fs.realpathSync(this.#file) : this.#file;
    const text = code.replace(/^\ufeff/, '');
    const compiled = asModule(text, file);
    this.#leftovers.own(() => {
      if (!compiled) {
        const module = Object.assign(moduleAt(file), { id: '.' });
        Module._cache[file] = module;
        process.mainModule = module;
        module._compile(text, file, 'commonjs');
        module.loaded = true;
        return;
      }
      // The parameters hide the globals that cells have and modules lack.
      const start = evaluate(
        `(function(${COMMONJS_NAMES}){"use strict";return ${compiled.body}})`,
        file,
      );
      this.#isAwaiting = true;
      start()(gate(isLive), loaderAt(file)).then(() => {
        this.#isAwaiting = false;
      }, fail);
    });
  }

  /** Counts what the running callback goes on to start as the script's. */
  resume() {
    this.#leftovers.adopt();
  }

  /** The code with which it ends if nothing is left to do. */
  get code() {
    return process.exitCode ?? (this.#isAwaiting ? UNSETTLED : 0);
  }

  /** @param {string} event */
  listeners(event) {
    return events.rawListeners(event).filter((listener) => !this.#older.includes(listener));
  }

  /** Leaves the process as a notebook has it. */
  end() {
    for (const event of EVENTS) {
      for (const listener of this.listeners(event))
        events.off(event, /** @type {any} */ (listener));
    }
    if (process.mainModule) delete Module._cache[process.mainModule.filename];
    process.mainModule = undefined;
    process.argv = [process.execPath];
    this.#leftovers.restore();
  }
}

/**
 * Node reads an ES module only from a file, and only once, so it is rewritten as a cell is.
 * @type {(text: string, file: string) => import('./compiler.js').Compiled | undefined}
 * @returns Nothing for CommonJS.
 */
function asModule(text, file) {
  const type = { '.mjs': 'module', '.cjs': 'commonjs' }[path.extname(file)] ?? packageType(file);
  if (type === 'module') return compile(text, file, 'module');
  if (type === 'commonjs' || !/\b(import|export|await)\b/.test(text)) return undefined;
  try {
    vm.compileFunction(text, COMMONJS_NAMES);
    return undefined;
  } catch {
    return compile(text, file, 'module');
  }
}

/** @type {(file: string) => string | undefined} */
function packageType(file) {
  const folder = path.dirname(file);
  const manifest = path.join(folder, 'package.json');
  if (path.basename(folder) === 'node_modules') return undefined;
  if (!fs.existsSync(manifest)) return folder === file ? undefined : packageType(folder);
  try {
    return JSON.parse(fs.readFileSync(manifest, 'utf8').replace(/^\ufeff/, ''))?.type;
  } catch (error) {
    throw new Error(`cannot read ${manifest}: ${/** @type {Error} */ (error).message}`);
  }
}

module.exports = { Script };
