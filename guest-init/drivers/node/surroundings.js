// A cell's directory and environment.
//
// Each is touched only if it differs from the previous request's. That is quicker, and it lets a
// cell's own `process.chdir` or `process.env` changes last, as they do in a notebook.

'use strict';

const Module = /** @type {any} */ (require('node:module'));
const process = require('node:process');

/** What the last request asked for, and what that replaced. */
class Surroundings {
  #directory;
  #env = '';
  /** @type {Map<string, string | undefined>} */
  #replaced = new Map();

  /** @param {string} directory */
  constructor(directory) {
    this.#directory = directory;
  }

  /**
   * Throws if the directory cannot be entered.
   * @param {import('./channel.js').Request} request
   */
  enter({ directory, env }) {
    if (directory !== this.#directory) {
      process.chdir(directory);
      this.#directory = directory;
    }
    if (env !== this.#env) this.#layEnv(env);
  }

  /** @param {string} env */
  #layEnv(env) {
    const modulePath = process.env.NODE_PATH;
    for (const [name, old] of this.#replaced) {
      if (old === undefined) delete process.env[name];
      else process.env[name] = old;
    }
    this.#replaced.clear();
    for (const entry of env.split('\0').slice(0, -1)) {
      const [name] = entry.split('=', 1);
      if (!this.#replaced.has(name)) this.#replaced.set(name, process.env[name]);
      process.env[name] = entry.slice(name.length + 1);
    }
    this.#env = env;
    // Node reads this only when it starts.
    if (process.env.NODE_PATH !== modulePath) Module._initPaths();
  }
}

module.exports = { Surroundings };
