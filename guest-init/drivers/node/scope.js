// The global scope that cells share, and what their rewritten code calls.

'use strict';

const { spawnSync } = require('node:child_process');
const { existsSync } = require('node:fs');
const Module = /** @type {any} */ (require('node:module'));
const path = require('node:path');
const process = require('node:process');
const { pathToFileURL } = require('node:url');
const vm = require('node:vm');
const { compile } = require('./compiler.js');

const { Promise, URL } = globalThis;

/** How long a cell whose command died of SIGINT waits for its own. */
const INTERRUPT_MILLISECONDS = 500;

/**
 * Makes the module for a file, without reading the file.
 * @param {string} file
 */
function moduleAt(file) {
  const paths = Module._nodeModulePaths(path.dirname(file));
  return Object.assign(new Module(file), { filename: file, paths });
}

/**
 * `require`, `import()` and `import.meta` as they would be in a file.
 * @param {string} file
 */
function loaderAt(file) {
  // Only code that Node itself compiled may use `import()` with no flag and no warning.
  const module = moduleAt(file);
  module._compile(
    `exports.load = (...args) => import(args[0], args[1]);\n//# sourceURL=${__filename}`,
    file,
    'commonjs',
  );
  const { load } = module.exports;
  const require = Module.createRequire(file);
  const url = pathToFileURL(file).href;
  const resolve = (/** @type {string} */ name) => {
    if (Module.isBuiltin(name)) return name.replace(/^(node:)?/, 'node:');
    return (/^[./]|:/.test(name) ? new URL(name, url) : pathToFileURL(require.resolve(name))).href;
  };
  return {
    require,
    import: load,
    meta: { url, filename: file, dirname: path.dirname(file), main: true, resolve },
    /** @type {(name: string, wanted: (string | null)[], attributes: object) => Promise<unknown[]>} */
    async bindings(name, wanted, attributes) {
      const exports = await load(name, { with: attributes });
      return wanted.map((key) => {
        if (key === null) return exports;
        if (key in exports) return exports[key];
        throw new SyntaxError(`The module '${name}' has no export named '${key}'`);
      });
    },
  };
}

/**
 * Makes a cell's `$gate`, through which each top-level `await` goes.
 * @param {() => boolean} isLive
 */
function gate(isLive) {
  const never = () => new Promise(() => {});
  return (/** @type {unknown} */ awaited) =>
    Promise.resolve(awaited).then(
      (value) => (isLive() ? value : never()),
      (error) => (isLive() ? Promise.reject(error) : never()),
    );
}

/** @type {(code: string, filename: string) => any} */
function evaluate(code, filename) {
  return new vm.Script(code, { filename, lineOffset: -1 }).runInThisContext({
    displayErrors: false,
  });
}

/** @type {(name: string, value: unknown, enumerable?: boolean) => void} */
function define(name, value, enumerable = true) {
  // It fails for a function's name, which is a plain variable already.
  Reflect.defineProperty(globalThis, name, {
    value,
    enumerable,
    writable: true,
    configurable: true,
  });
}

/** Runs notebook cells. */
class Scope {
  /** @type {Set<string>} */
  #constants = new Set();
  /** @type {Map<string, ReturnType<typeof loaderAt>>} */
  #loaders = new Map();
  #runtime;

  /**
   * @param {Function} display
   * @param {() => void} wait Returns once init has taken in all that was written.
   */
  constructor(display, wait) {
    const here = () => this.#loader();
    this.#runtime = {
      import: (/** @type {unknown[]} */ ...args) => here().import(...args),
      /** @type {ReturnType<typeof loaderAt>['bindings']} */
      bindings: (...args) => here().bindings(...args),
      get meta() {
        return here().meta;
      },
      shell: (/** @type {string} */ command) => shell(command, wait),
      // A global that is not writable would ignore an assignment in silence.
      constants: new Proxy(globalThis, {
        get: (_, name) => Reflect.get(globalThis, name),
        set: (_, name, value) => {
          if (this.#constants.has(name.toString()))
            throw new TypeError('Assignment to constant variable.');
          return Reflect.set(globalThis, name, value);
        },
      }),
    };
    Object.defineProperty(globalThis, '$keiki', { value: this.#runtime });
    Object.defineProperty(globalThis, 'require', {
      get: () => here().require,
      set: (value) => define('require', value),
      configurable: true,
    });
    const module = moduleAt(path.resolve('[cell]'));
    // As under `node -e`, so that a pasted file works.
    const globals = {
      display,
      module,
      exports: module.exports,
      __dirname: '.',
      __filename: '[cell]',
    };
    for (const [name, value] of Object.entries(globals)) define(name, value, false);
  }

  /**
   * Requires a module, and binds the last part of its name, in camel case.
   * @param {string} name
   */
  preload(name) {
    const last = path.basename(name.replace(/^node:/, '')).replace(/\.(c?js|json)$/, '');
    define(
      last.replace(/[^\w$]+(.?)/g, (_, letter) => letter.toUpperCase()),
      this.#loader().require(name),
    );
  }

  /**
   * @param {string} code
   * @param {string} name
   * @param {() => boolean} isLive Whether the cell is still running.
   * @returns {{outcome: [unknown] | Promise<[unknown] | undefined>, isAwaited: boolean}} The value
   *   is in an array, which keeps a promise from being awaited unasked.
   */
  run(code, name, isLive) {
    const cell = compile(code, name, 'cell', this.#constants);
    for (const it of cell.names) {
      define(it, Reflect.get(globalThis, it));
      this.#constants.delete(it);
    }
    for (const it of cell.constants) this.#constants.add(it);
    if (cell.functions) evaluate(cell.functions, name);
    const value = evaluate(cell.body, name);
    return {
      outcome: cell.isAsync
        ? value(gate(isLive), this.#runtime)
        : [cell.value === 'none' ? undefined : value],
      isAwaited: cell.value === 'plain',
    };
  }

  /** @returns {() => void} What puts the globals back as they are now. */
  checkpoint() {
    const saved = Object.getOwnPropertyDescriptors(globalThis);
    return () => {
      for (const name of Object.keys(globalThis)) {
        if (Object.hasOwn(saved, name)) Reflect.defineProperty(globalThis, name, saved[name]);
        else if (!Reflect.deleteProperty(globalThis, name))
          Reflect.set(globalThis, name, undefined);
      }
      this.#constants.clear();
    };
  }

  #loader() {
    const folder = process.cwd();
    const loader = this.#loaders.get(folder) ?? loaderAt(path.join(folder, '[cell]'));
    this.#loaders.set(folder, loader);
    return loader;
  }
}

/**
 * `!command`, which leaves its status in `_exit_code` and does not fail the cell.
 * @type {(command: string, wait: () => void) => void}
 */
function shell(command, wait) {
  wait();
  const program = existsSync('/bin/bash') ? '/bin/bash' : '/bin/sh';
  const { error, signal, status } = spawnSync(program, ['-c', command], { stdio: 'inherit' });
  if (error) throw error;
  if (signal === 'SIGINT')
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, INTERRUPT_MILLISECONDS);
  wait();
  define('_exit_code', status ?? signal, false);
}

module.exports = { Scope, evaluate, gate, loaderAt, moduleAt };
