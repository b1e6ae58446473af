//! Disjoint lists of small integers that concatenate in constant time.
//!
//! Merging chains means joining lists all the time. With a `Vec` for each, allocation would cost more than the layout.

/// One list. Its items are stored in a [`Lists`].
#[derive(Clone, Copy)]
pub struct List {
    pub first: u32,
    pub last: u32,
    pub len: u32,
}

impl List {
    pub const EMPTY: List = List { first: 0, last: 0, len: 0 };

    pub fn of(item: u32) -> List {
        List { first: item, last: item, len: 1 }
    }
}

/// The successor of every item. An item is in one list at a time.
pub struct Lists {
    next: Vec<u32>,
}

impl Lists {
    pub fn new(items: usize) -> Lists {
        Lists { next: vec![0; items] }
    }

    pub fn next(&self, item: u32) -> u32 {
        self.next[item as usize]
    }

    pub fn join(&mut self, front: List, back: List) -> List {
        match (front.len, back.len) {
            (0, _) => back,
            (_, 0) => front,
            _ => {
                self.next[front.last as usize] = back.first;
                List { first: front.first, last: back.last, len: front.len + back.len }
            }
        }
    }

    pub fn iter(&self, list: List) -> impl Iterator<Item = u32> + Clone {
        let mut next = list.first;
        (0..list.len).map(move |_| {
            let after = self.next(next);
            std::mem::replace(&mut next, after)
        })
    }
}
