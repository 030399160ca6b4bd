// Reaches two things that JavaScript cannot, with a shared object that is assembled here because an
// image has no compiler.
//
// OpenSSL has generators for each thread. They reseed after a number of draws, after some minutes,
// or in a new process, and Node calls nothing that would force it. So they are taken out of use:
// with a RAND_METHOD set, every draw, for keys and TLS too, is a getrandom call, and there is no
// state for copies to share.
//
// Node's signal handlers wait for the event loop. This one, for SIGPWR, sets a byte at once.

'use strict';

const { Buffer } = require('node:buffer');
const fs = require('node:fs');
const os = require('node:os');
const process = require('node:process');

const ENTRY = 'napi_register_module_v1';
const IMPORTS = ['napi_get_buffer_info', 'signal', 'RAND_set_rand_method'];
// The fields of RAND_METHOD: seed, bytes, cleanup, add, pseudorand and status.
const METHOD = ['succeed', 'draw', 'succeed', 'succeed', 'draw', 'succeed'];

// x86-64. A name after the bytes stands for the 32-bit distance to it.
const PROGRAM = `
  ${ENTRY}:                       ; (env, exports), where exports is the flag's array
    50                            ; push rax
    488d15 flag                   ; lea rdx, [flag]
    31c9                          ; xor ecx, ecx
    ff15 napi_get_buffer_info     ; call
    bf1e000000                    ; mov edi, SIGPWR
    488d35 handler                ; lea rsi, [handler]
    ff15 signal                   ; call
    488d3d method                 ; lea rdi, [method]
    ff15 RAND_set_rand_method     ; call
    58                            ; pop rax
  fail:
    31c0                          ; xor eax, eax
    c3                            ; ret
  handler:
    488b05 flag                   ; mov rax, [flag]
    c60001                        ; mov byte [rax], 1
    c3                            ; ret
  draw:                           ; (buffer, length)
    4863f6                        ; movsxd rsi, esi
  again:
    4885f6                        ; test rsi, rsi
    0f8e succeed                  ; jle
    31d2                          ; xor edx, edx
    b83e010000                    ; mov eax, SYS_getrandom
    0f05                          ; syscall
    4883f8fc                      ; cmp rax, -EINTR
    0f84 again                    ; je
    4885c0                        ; test rax, rax
    0f88 fail                     ; js
    4801c7                        ; add rdi, rax
    4829c6                        ; sub rsi, rax
    e9 again                      ; jmp
  succeed:
    b801000000                    ; mov eax, 1
    c3                            ; ret
`;

// Offsets in the file, and in memory. The first page can be run, and the second written.
const PAGE = 0x1000;
const AT = {
  hash: 0x200,
  symbols: 0x280,
  strings: 0x300,
  relocations: 0x400,
  code: 0x600,
  dynamic: PAGE,
  imports: PAGE + 0x100,
  method: PAGE + 0x180,
  flag: PAGE + 0x1c0,
};

// From the System V ABI and its x86-64 supplement.
const ENTRY_BYTES = 24;
const PT = { LOAD: 1, DYNAMIC: 2, GNU_STACK: 0x6474e551 };
const PF = { RX: 5, RW: 6 };
const DT = { HASH: 4, STRTAB: 5, SYMTAB: 6, RELA: 7, RELASZ: 8, RELAENT: 9, STRSZ: 10, SYMENT: 11 };
const R = { GLOB_DAT: 6, RELATIVE: 8 };
const GLOBAL_FUNCTION = 0x12;

/**
 * Loads the shared object, or throws.
 * @param {Uint8Array} flag Its first byte becomes 1 at each SIGPWR. It must never be collected.
 */
function load(flag) {
  if (process.arch !== 'x64') throw new Error(`the processor is ${process.arch}, not x64`);
  const folder = fs.mkdtempSync(`${fs.existsSync('/dev/shm') ? '/dev/shm' : os.tmpdir()}/keiki-`);
  try {
    fs.writeFileSync(`${folder}/random.node`, link());
    process.dlopen({ exports: flag }, `${folder}/random.node`, os.constants.dlopen.RTLD_NOW);
  } finally {
    fs.rmSync(folder, { recursive: true });
  }
}

/** @returns {Buffer} An ELF file. */
function link() {
  const file = Buffer.alloc(2 * PAGE);
  const address = assemble(file);
  /**
   * Writes integers, whose sizes in bytes are the digits of `sizes`.
   * @type {(at: number, sizes: string, ...values: number[]) => void}
   */
  const put = (at, sizes, ...values) => {
    [...sizes].map(Number).forEach((size, i) => {
      file.writeUIntLE(values[i], at, Math.min(size, 6));
      at += size;
    });
  };

  const segments = [
    [PT.LOAD, PF.RX, 0, PAGE],
    [PT.LOAD, PF.RW, PAGE, PAGE],
    [PT.DYNAMIC, PF.RW, AT.dynamic, AT.imports - AT.dynamic],
    [PT.GNU_STACK, PF.RW, 0, 0],
  ];
  // 64-bit, little-endian, a shared object for x86-64, with the segments right after the header.
  file.write('\x7fELF\x02\x01\x01');
  put(16, '2248884222', 3, 62, 1, 0, 64, 0, 0, 64, 56, segments.length);
  segments.forEach(([type, access, at, size], i) => {
    put(64 + 56 * i, '44888888', type, access, at, at, at, size, size, PAGE);
  });

  // Symbol 0 is reserved. The hash table's one bucket holds the last, which alone is defined.
  const names = ['', ...IMPORTS, ENTRY];
  const strings = `${names.join('\0')}\0`;
  file.write(strings, AT.strings);
  put(AT.hash, '444', 1, names.length, names.length - 1);
  names.forEach((name, i) => {
    const [section, value] = name === ENTRY ? [1, address[ENTRY]] : [0, 0];
    const fields = [strings.indexOf(name), GLOBAL_FUNCTION, 0, section, value];
    if (name) put(AT.symbols + ENTRY_BYTES * i, '41128', ...fields);
  });

  const relocations = [
    ...IMPORTS.map((name, i) => [address[name], R.GLOB_DAT, i + 1, 0]),
    ...METHOD.map((name, i) => [AT.method + 8 * i, R.RELATIVE, 0, address[name]]),
  ];
  relocations.forEach((fields, i) => {
    put(AT.relocations + ENTRY_BYTES * i, '8448', ...fields);
  });

  [
    [DT.HASH, AT.hash],
    [DT.STRTAB, AT.strings],
    [DT.STRSZ, strings.length],
    [DT.SYMTAB, AT.symbols],
    [DT.SYMENT, ENTRY_BYTES],
    [DT.RELA, AT.relocations],
    [DT.RELASZ, ENTRY_BYTES * relocations.length],
    [DT.RELAENT, ENTRY_BYTES],
  ].forEach((fields, i) => {
    put(AT.dynamic + 16 * i, '88', ...fields);
  });
  return file;
}

/**
 * Writes the program into `file`.
 * @param {Buffer} file
 * @returns {Record<string, number>} The address of each name.
 */
function assemble(file) {
  /** @type {Record<string, number>} */
  const address = { flag: AT.flag, method: AT.method };
  IMPORTS.forEach((name, i) => {
    address[name] = AT.imports + 8 * i;
  });
  /** @type {[number, string][]} */
  const references = [];
  let at = AT.code;
  for (const line of PROGRAM.replace(/;.*/g, '').trim().split('\n')) {
    const [word, target] = line.trim().split(' ');
    if (word.endsWith(':')) address[word.slice(0, -1)] = at;
    else at += file.write(word, at, 'hex');
    if (target) {
      at += 4;
      references.push([at, target]);
    }
  }
  for (const [end, target] of references) file.writeInt32LE(address[target] - end, end - 4);
  return address;
}

module.exports = { load };
