//! A tiny portable assembly language, in which the longer routines of an instrumented program are written once.
//!
//! They run before any library is ready and talk only to the kernel. Speed does not matter in them.

use crate::arch::code::Target;

/// A 64-bit variable, held in a register. System calls return in the first and keep the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable(pub u8);

pub const RESULT: Variable = Variable(0);
pub const VARIABLES: u8 = 6;
/// How many 64-bit words of stack a routine has.
pub const STACK_WORDS: u8 = 12;

/// A 64-bit word of memory.
#[derive(Clone, Copy, Debug)]
pub enum Cell {
    At(Target),
    /// So many bytes behind the address in the variable.
    Behind(Variable, i32),
    /// A word of the routine's stack.
    Stack(u8),
}

#[derive(Clone, Copy, Debug)]
pub enum Expression {
    Of(Variable),
    Number(i64),
    Content(Cell),
    Address(Cell),
    /// One of the first three arguments that the routine was entered with.
    Argument(u8),
    /// The address of the routine, also in a copy of it.
    Start,
    ThreadPointer,
}

impl From<Variable> for Expression {
    fn from(variable: Variable) -> Self {
        Self::Of(variable)
    }
}

impl From<i64> for Expression {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<Cell> for Expression {
    fn from(cell: Cell) -> Self {
        Self::Content(cell)
    }
}

/// A comparison of signed numbers.
#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    NotLess,
}

impl Comparison {
    fn opposite(self) -> Self {
        match self {
            Self::Equal => Self::NotEqual,
            Self::NotEqual => Self::Equal,
            Self::Less => Self::NotLess,
            Self::NotLess => Self::Less,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    /// Without signs.
    Divide,
    And,
    Or,
}

#[derive(Clone, Copy, Debug)]
pub enum Syscall {
    Close,
    Fallocate,
    Fchmod,
    Fchmodat,
    Fcntl,
    Ftruncate,
    Geteuid,
    Getpid,
    GetRobustList,
    Gettid,
    Kill,
    Lseek,
    Madvise,
    Mkdirat,
    Mmap,
    Mprotect,
    Openat,
    Pread,
    Prlimit,
    Pwrite,
    Sigaction,
    Sigprocmask,
    Tkill,
    Writev,
}

/// A place to go to in a [`Script`].
#[derive(Clone, Copy, Debug)]
pub struct Mark(pub usize);

#[derive(Clone, Debug)]
pub enum Statement {
    Place(Mark),
    Goto(Mark),
    GotoIf(Expression, Comparison, Expression, Mark),
    Set(Variable, Expression),
    Compute(Variable, Operator, Expression),
    Store(Cell, Expression),
    /// Stores the value if the cell holds [`RESULT`], which becomes what the cell held. It is atomic, and orders all
    /// other accesses.
    Exchange(Cell, Expression),
    System(Syscall, Vec<Expression>),
    /// Loads the thread's own version of a word of the default counters.
    LoadOwn(Variable, Target),
    /// Makes this the thread's distance from the default counters to its own.
    SetDistance(Variable),
    /// Where a thread pointer cannot be read until it is set: sets it to this zeroed memory.
    ProvideThreadPointer(Target),
}

#[derive(Default)]
pub struct Script {
    pub statements: Vec<Statement>,
    pub marks: usize,
}

/// Appends a system call to a [`Script`].
macro_rules! system {
    ($script:expr, $call:ident $(, $argument:expr)*) => {
        $script.push($crate::arch::count::Statement::System(
            $crate::arch::count::Syscall::$call,
            vec![$($crate::arch::count::Expression::from($argument)),*],
        ))
    };
}
pub(crate) use system;

impl Script {
    pub fn push(&mut self, statement: Statement) {
        self.statements.push(statement);
    }

    /// A mark that is yet to be placed.
    pub fn mark(&mut self) -> Mark {
        self.marks += 1;
        Mark(self.marks - 1)
    }

    pub fn place(&mut self, mark: Mark) {
        self.push(Statement::Place(mark));
    }

    pub fn here(&mut self) -> Mark {
        let mark = self.mark();
        self.place(mark);
        mark
    }

    pub fn goto(&mut self, mark: Mark) {
        self.push(Statement::Goto(mark));
    }

    pub fn goto_if(&mut self, left: impl Into<Expression>, test: Comparison, right: impl Into<Expression>, to: Mark) {
        self.push(Statement::GotoIf(left.into(), test, right.into(), to));
    }

    /// Appends statements that may go to their own end.
    pub fn block(&mut self, body: impl FnOnce(&mut Self, Mark)) {
        let end = self.mark();
        body(self, end);
        self.place(end);
    }

    pub fn when(
        &mut self,
        left: impl Into<Expression>,
        test: Comparison,
        right: impl Into<Expression>,
        body: impl FnOnce(&mut Self),
    ) {
        self.block(|script, end| {
            script.goto_if(left, test.opposite(), right, end);
            body(script);
        });
    }

    /// Runs `body` and adds `step` to the variable, for as long as that is less than `end`.
    pub fn step_to(&mut self, variable: Variable, step: i64, end: impl Into<Expression>, body: impl FnOnce(&mut Self)) {
        let again = self.here();
        self.when(variable, Comparison::Less, end, |script| {
            body(script);
            script.add(variable, step);
            script.goto(again);
        });
    }

    pub fn set(&mut self, variable: Variable, value: impl Into<Expression>) {
        self.push(Statement::Set(variable, value.into()));
    }

    pub fn compute(&mut self, variable: Variable, operator: Operator, value: impl Into<Expression>) {
        self.push(Statement::Compute(variable, operator, value.into()));
    }

    pub fn add(&mut self, variable: Variable, value: impl Into<Expression>) {
        self.compute(variable, Operator::Add, value);
    }

    /// Sets the variable to the result of an operation.
    pub fn set_to(
        &mut self,
        variable: Variable,
        left: impl Into<Expression>,
        operator: Operator,
        right: impl Into<Expression>,
    ) {
        self.set(variable, left);
        self.compute(variable, operator, right);
    }

    /// Lowers the variable to `limit`, if it is above.
    pub fn limit(&mut self, variable: Variable, limit: impl Into<Expression> + Copy) {
        self.when(limit, Comparison::Less, variable, |script| script.set(variable, limit));
    }

    pub fn store(&mut self, cell: Cell, value: impl Into<Expression>) {
        self.push(Statement::Store(cell, value.into()));
    }

    /// Replaces `old` in the cell by `new` at one stroke, or else goes to `failed`. Neither may be [`RESULT`].
    pub fn replace(&mut self, cell: Cell, old: impl Into<Expression> + Copy, new: impl Into<Expression>, failed: Mark) {
        self.set(RESULT, old);
        self.push(Statement::Exchange(cell, new.into()));
        self.goto_if(RESULT, Comparison::NotEqual, old, failed);
    }
}
