//! Makes system calls as a thread of one of our own monitors, with all that confines that thread.

#![expect(unsafe_code, reason = "ptrace")]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::{mem, ptr};

use libc::{c_long, c_uint, user_regs_struct};
use rustix::io::Errno;

const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
/// Below the part of the stack that the thread may be using.
const SPARE_STACK_OFFSET: u64 = 8192;

/// The thread stands still until this is dropped.
pub(crate) struct Intruder {
    thread: i32,
    memory: File,
    registers: user_regs_struct,
}

impl Intruder {
    /// Takes over the thread with this `name`, as soon as it is in a system call.
    pub(crate) fn enter(process: i32, name: &str) -> Self {
        let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
        let thread = (threads.map(|entry| entry.unwrap().path()))
            .find(|path| fs::read_to_string(path.join("comm")).unwrap().trim() == name)
            .unwrap();
        let id = thread.file_name().unwrap().to_str().unwrap();
        loop {
            let mut this = Self {
                thread: id.parse().unwrap(),
                memory: (File::options().read(true).write(true))
                    .open(thread.join("mem"))
                    .unwrap(),
                // SAFETY: the registers are plain integers.
                registers: unsafe { mem::zeroed() },
            };
            this.trace(libc::PTRACE_SEIZE, ptr::null_mut());
            this.trace(libc::PTRACE_INTERRUPT, ptr::null_mut());
            this.wait();
            this.registers = this.registers();
            let mut last = [0; SYSCALL_INSTRUCTION.len()];
            (this.memory.read_exact_at(&mut last, this.registers.rip - 2)).unwrap();
            if last == SYSCALL_INSTRUCTION {
                return this;
            }
        }
    }

    /// `openat2`, with none of the restrictions that the workspace's server asks for.
    pub(crate) fn open(&self, directory: i32, path: &str, flags: i32) -> Result<u64, Errno> {
        let how = [flags as u64, 0, 0].map(u64::to_ne_bytes).concat();
        let (at, len) = (self.registers.rsp - SPARE_STACK_OFFSET, how.len() as u64);
        let bytes = [&how, path.as_bytes(), b"\0"].concat();
        self.memory.write_all_at(&bytes, at).unwrap();
        let file = self.call(libc::SYS_openat2, [directory as u64, at + len, at, len])?;
        self.call(libc::SYS_close, [file, 0, 0, 0])
    }

    pub(crate) fn call(&self, number: c_long, arguments: [u64; 4]) -> Result<u64, Errno> {
        self.prepare(number, arguments);
        self.trace(libc::PTRACE_SINGLESTEP, ptr::null_mut());
        self.wait();
        match self.registers().rax as i64 {
            error @ -4095..0 => Err(Errno::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    /// Lets the thread go into a call from which it will not come back.
    pub(crate) fn leave_with(self, number: c_long) {
        self.prepare(number, [0; 4]);
        self.trace(libc::PTRACE_DETACH, ptr::null_mut());
        mem::forget(self);
    }

    fn prepare(&self, number: c_long, [rdi, rsi, rdx, r10]: [u64; 4]) {
        let mut registers = user_regs_struct {
            rip: self.registers.rip - SYSCALL_INSTRUCTION.len() as u64,
            rax: number as u64,
            // The interrupted call is not to be restarted yet.
            orig_rax: u64::MAX,
            rdi,
            rsi,
            rdx,
            r10,
            ..self.registers
        };
        self.trace(libc::PTRACE_SETREGS, &raw mut registers);
    }

    fn registers(&self) -> user_regs_struct {
        let mut registers = self.registers;
        self.trace(libc::PTRACE_GETREGS, &raw mut registers);
        registers
    }

    fn trace(&self, request: c_uint, registers: *mut user_regs_struct) {
        // SAFETY: each request takes either registers or nothing.
        let result = unsafe { libc::ptrace(request, self.thread, 0usize, registers) };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    }

    fn wait(&self) {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        let thread = unsafe { libc::waitpid(self.thread, &raw mut status, libc::__WALL) };
        let is_trapped = libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP;
        assert!(thread == self.thread && is_trapped, "status {status:#x}");
    }
}

impl Drop for Intruder {
    fn drop(&mut self) {
        let mut registers = self.registers;
        self.trace(libc::PTRACE_SETREGS, &raw mut registers);
        self.trace(libc::PTRACE_DETACH, ptr::null_mut());
    }
}
