// Asks a value for all the formats in which it can be shown, by the conventions of Deno's kernel,
// of tslab and IJavascript, and of IPython.

'use strict';

const { Buffer } = require('node:buffer');
const process = require('node:process');
const { inspect, types } = require('node:util');
const { describe } = require('./errors.js');

const { parse, stringify } = JSON;

const BUNDLES = [Symbol.for('Jupyter.display'), '_repr_mimebundle_', '_toMime'];
const METHODS = {
  'text/html': ['toHTML', '_toHtml', '_repr_html_'],
  'text/markdown': ['toMarkdown', '_repr_markdown_'],
  'text/latex': ['toLaTeX', '_repr_latex_'],
  'application/json': ['_repr_json_'],
  'image/png': ['toPNG', '_toPng', '_repr_png_'],
  'image/jpeg': ['toJPEG', '_toJpeg', '_repr_jpeg_'],
  'image/svg+xml': ['toSVG', '_toSvg', '_repr_svg_'],
  'application/pdf': ['toPDF', '_repr_pdf_'],
};
/** Data with more values than this, or nested deeper, is shown only as text. */
const MAX_JSON_VALUES = 100_000;
const MAX_JSON_DEPTH = 100;

/** @typedef {Record<string, string>} Data Text for each MIME type. */

/**
 * @param {any} value
 * @returns {Data | Promise<Data>} A promise only if one of the value's methods gave one.
 */
function formats(value) {
  // A proxy may claim to have every method, and a class's are meant for its instances.
  if (typeof value !== 'object' || value === null || types.isProxy(value)) {
    return { 'text/plain': inspect(value) };
  }
  const answers = [BUNDLES, ...Object.values(METHODS)].map((names) => ask(value, names));
  const gather = (/** @type {any[]} */ [bundle, ...contents]) => {
    const asked = Object.fromEntries(Object.keys(METHODS).map((mime, i) => [mime, contents[i]]));
    const data = { ...encode(asked), ...encode(bundle) };
    if (Object.keys(data).length === 0 && isData(value))
      data['application/json'] = stringify(value);
    return { 'text/plain': data['text/plain'] ?? inspect(value), ...data };
  };
  return answers.some(types.isPromise) ? Promise.all(answers).then(gather) : gather(answers);
}

/** @type {(value: any, names: (string | symbol)[]) => unknown} */
function ask(value, names) {
  let name = names[0];
  try {
    for (name of names) {
      if (typeof value[name] !== 'function') continue;
      const answer = value[name]();
      return types.isPromise(answer) ? answer.catch((error) => complain(name, error)) : answer;
    }
  } catch (error) {
    complain(name, error);
  }
  return undefined;
}

/**
 * Turns each format into text, leaving out those that cannot be.
 * @param {unknown} bundle
 */
function encode(bundle) {
  /** @type {Data} */
  const data = {};
  for (const [mime, content] of Object.entries(typeof bundle === 'object' ? (bundle ?? {}) : {})) {
    try {
      if (content !== undefined && content !== null) data[mime] = asText(mime, content);
    } catch (error) {
      complain(mime, error);
    }
  }
  return data;
}

/** @type {(mime: string, content: any) => string} */
function asText(mime, content) {
  if (/[/+]json$/.test(mime)) {
    try {
      if (typeof content === 'string') return stringify(parse(content));
    } catch {
      // It is a string, and not JSON text.
    }
    return stringify(content) ?? 'null';
  }
  const isText = /^text\/|\+xml$|\/javascript$/.test(mime);
  // By convention, binary data that comes as text is in base64 already.
  if (typeof content === 'string') return isText ? content : content.replace(/^data:.*?,|\n/g, '');
  const view = types.isAnyArrayBuffer(content) ? new Uint8Array(content) : content;
  if (!ArrayBuffer.isView(view)) throw new TypeError('expected a string or bytes');
  return Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString(
    isText ? 'utf8' : 'base64',
  );
}

/**
 * Whether it is a plain object or array that JSON can hold. No getter is run to find out.
 * @param {object} root
 */
function isData(root) {
  let left = MAX_JSON_VALUES;
  /** @type {(value: any, depth: number) => boolean} */
  const check = (value, depth) => {
    if (--left < 0 || depth > MAX_JSON_DEPTH) return false;
    if (typeof value !== 'object') return !['bigint', 'function', 'symbol'].includes(typeof value);
    if (value === null || (depth > 0 && types.isDate(value))) return true;
    if (types.isProxy(value) || (Array.isArray(value) && value.length > left)) return false;
    if (![Object.prototype, Array.prototype, null].includes(Object.getPrototypeOf(value)))
      return false;
    return Object.keys(value).every((key) => {
      const field = Object.getOwnPropertyDescriptor(value, key);
      return !field?.get && check(field?.value, depth + 1);
    });
  };
  return check(root, 0);
}

/** @type {(what: string | symbol, error: unknown) => void} */
function complain(what, error) {
  const { name, value } = describe(error);
  process.stderr.write(`${what.toString()} is left out: ${name}: ${value}\n`);
}

/**
 * Makes the `display` global.
 * @param {(result: import('./channel.js').Result) => void} send
 */
function displayer(send) {
  const publish = (/** @type {Data} */ data) => send({ type: 'display', data });
  /** @type {(...values: any[]) => Promise<void> | undefined} */
  return function display(...values) {
    if (values.length === 2 && values[1]?.raw === true) {
      const data = encode(values[0]);
      publish({ 'text/plain': `<${Object.keys(data).join(', ')}>`, ...data });
      return undefined;
    }
    while (values.length > 0) {
      const data = formats(values.shift());
      if (data instanceof Promise) return data.then(publish).then(() => display(...values));
      publish(data);
    }
    return undefined;
  };
}

module.exports = { displayer, formats };
