//! Compiles a list of allowed calls to classic BPF.
//!
//! Every clone installs three filters. For each, the kernel compiles the program and then runs it for
//! every call's number, to cache the answers. So this makes short programs that search by halves, where
//! seccompiler's are linear and much longer. A test holds the two to the same answers.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, seccomp_data,
};
use seccompiler::{BpfProgram, sock_filter};

use super::Allow::{self, Any, Clear, OneOf};
use crate::error::{Error, Result};

/// From `linux/audit.h`.
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// So many calls are compared one by one.
const FEW: usize = 4;

/// An instruction, counted from the program's end.
#[derive(Clone, Copy)]
struct Label(usize);

/// Jumps lead only forward, so a program is written from its end.
struct Backwards {
    code: BpfProgram,
}

/// A call is allowed if any of its entries allows it.
pub(super) fn compile(list: &[Allow]) -> Result<BpfProgram> {
    let mut entries = BTreeMap::<u32, Vec<Allow>>::new();
    for entry in list {
        entries.entry(entry.call() as u32).or_default().push(*entry);
    }
    let mut program = Backwards { code: Vec::new() };
    // A trap refuses the call just as a kill does, and lets `fatal` name it first.
    let refuse = program.answer(SECCOMP_RET_TRAP);
    let allow = program.answer(SECCOMP_RET_ALLOW);
    let mut calls = Vec::new();
    for (call, entries) in entries {
        calls.push((call, program.check_arguments(&entries, allow, refuse)?));
    }
    let search = program.search(&calls, refuse)?;
    let native = program.load(offset_of!(seccomp_data, nr), search)?;
    let foreign = program.answer(SECCOMP_RET_KILL_PROCESS);
    let first = program.jump(BPF_JEQ, AUDIT_ARCH_X86_64, native, foreign)?;
    program.load(offset_of!(seccomp_data, arch), first)?;
    program.code.reverse();
    Ok(program.code)
}

impl Backwards {
    /// Goes to the label of the call whose number has been loaded.
    fn search(&mut self, calls: &[(u32, Label)], refuse: Label) -> Result<Label> {
        match calls.split_at(calls.len() / 2) {
            (lower, upper @ [(middle, _), ..]) if calls.len() > FEW => {
                let (upper, lower) = (self.search(upper, refuse)?, self.search(lower, refuse)?);
                self.jump(BPF_JGE, *middle, upper, lower)
            }
            _ => (calls.iter()).try_fold(refuse, |no, (call, yes)| {
                self.jump(BPF_JEQ, *call, *yes, no)
            }),
        }
    }

    /// Looks at the lower half of each argument, which is all that the kernel uses of these.
    fn check_arguments(&mut self, entries: &[Allow], allow: Label, refuse: Label) -> Result<Label> {
        if entries.iter().any(|it| matches!(it, Any(_))) {
            return Ok(allow);
        }
        entries.iter().try_fold(refuse, |other, entry| {
            let (argument, test) = match *entry {
                Any(_) => return Ok(allow),
                Clear(_, argument, bits) => {
                    (argument, self.jump(BPF_JSET, bits as u32, other, allow)?)
                }
                OneOf(_, argument, values) => {
                    let is = |no, value: &u64| self.jump(BPF_JEQ, *value as u32, allow, no);
                    (argument, values.iter().rev().try_fold(other, is)?)
                }
            };
            let offset = offset_of!(seccomp_data, args) + size_of::<u64>() * usize::from(argument);
            self.load(offset, test)
        })
    }

    /// A load cannot jump, so what uses it must be the instruction that was written last.
    fn load(&mut self, offset: usize, then: Label) -> Result<Label> {
        match self.distance(then)? {
            0 => Ok(self.push(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)),
            _ => Err(Error::Config("a seccomp list is empty".into())),
        }
    }

    fn jump(&mut self, test: u32, value: u32, yes: Label, no: Label) -> Result<Label> {
        let (yes, no) = (self.distance(yes)?, self.distance(no)?);
        Ok(self.push(BPF_JMP | test | BPF_K, value, yes, no))
    }

    fn answer(&mut self, action: u32) -> Label {
        self.push(BPF_RET | BPF_K, action, 0, 0)
    }

    fn distance(&self, to: Label) -> Result<u8> {
        u8::try_from(self.code.len() - to.0)
            .map_err(|_| Error::Config("a seccomp list is too long".into()))
    }

    fn push(&mut self, code: u32, k: u32, jt: u8, jf: u8) -> Label {
        let code = code as u16;
        self.code.push(sock_filter { code, jt, jf, k });
        Label(self.code.len())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use libc::{BPF_ALU, BPF_AND, BPF_JA};
    use seccompiler::{
        SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };

    use super::*;

    const AUDIT_ARCH_I386: u32 = 0x4000_0003;
    const X32_CALL: u32 = 1 << 30;

    fn by_seccompiler(list: &[Allow]) -> BpfProgram {
        let rule = |argument, test, value| {
            let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value);
            SeccompRule::new(vec![condition.unwrap()]).unwrap()
        };
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for entry in list {
            let own = rules.entry(entry.call()).or_default();
            match *entry {
                Any(_) => own.clear(),
                OneOf(_, argument, values) => {
                    own.extend(
                        values
                            .iter()
                            .map(|it| rule(argument, SeccompCmpOp::Eq, *it)),
                    );
                }
                Clear(_, argument, bits) => {
                    own.push(rule(argument, SeccompCmpOp::MaskedEq(bits as u64), 0));
                }
            }
        }
        let (refuse, allow) = (SeccompAction::Trap, SeccompAction::Allow);
        let filter = SeccompFilter::new(rules, refuse, allow, TargetArch::x86_64);
        filter.unwrap().try_into().unwrap()
    }

    /// `data` is a `seccomp_data`.
    fn answer(program: &[sock_filter], data: &[u32; 16]) -> u32 {
        let (mut place, mut loaded) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[place];
            let either = |test| usize::from(if test { jt } else { jf });
            place += 1;
            match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_W | BPF_ABS => loaded = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => loaded &= k,
                code if code == BPF_JMP | BPF_JA => place += k as usize,
                code if code == BPF_JMP | BPF_JEQ => place += either(loaded == k),
                code if code == BPF_JMP | BPF_JGE => place += either(loaded >= k),
                code if code == BPF_JMP | BPF_JSET => place += either(loaded & k != 0),
                code => panic!("instruction {code:#x}"),
            }
        }
    }

    /// Tries every call, and for those listed every value that is listed, or near one, as each argument.
    pub(in crate::seccomp) fn assert_agrees_with_seccompiler(list: &[Allow]) {
        let (ours, theirs) = (compile(list).unwrap(), by_seccompiler(list));
        let compare = |data| {
            let ours = answer(&ours, &data);
            assert_eq!(ours, answer(&theirs, &data), "{data:x?}");
            ours
        };
        for call in (0..1024).flat_map(|it| [it, it | X32_CALL, !it]) {
            let mut data = [0; 16];
            data[..2].copy_from_slice(&[call, AUDIT_ARCH_I386]);
            assert_eq!(compare(data), SECCOMP_RET_KILL_PROCESS);
            data[1] = AUDIT_ARCH_X86_64;
            let is_listed = list.iter().any(|it| it.call() as u32 == call);
            assert!(compare(data) == SECCOMP_RET_TRAP || is_listed);
        }
        let values = list.iter().flat_map(|entry| match *entry {
            Any(_) => vec![],
            OneOf(_, _, values) => Vec::from_iter(values.iter().map(|it| *it as u32)),
            Clear(_, _, bits) => vec![bits as u32],
        });
        for value in values.flat_map(|it| [it, it.wrapping_sub(1), it.wrapping_add(1), !it]) {
            for (entry, word) in list.iter().flat_map(|it| (4..16).map(move |n| (it, n))) {
                for others in [0, u32::MAX] {
                    let mut data = [others; 16];
                    (data[0], data[1], data[word]) =
                        (entry.call() as u32, AUDIT_ARCH_X86_64, value);
                    compare(data);
                }
            }
        }
    }

    #[test]
    fn a_list_that_cannot_be_compiled_is_an_error() {
        assert!(compile(&[]).is_err());
        assert!(compile(&[OneOf(0, 0, &[])]).is_err());
        assert!(compile(&Vec::from_iter((0..300).map(Any))).is_err());
    }
}
