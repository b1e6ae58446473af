//! Arithmetic on one number or one lane of a vector.

/// Comparisons give all ones or zero. Shifts by the width or more shift everything out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calculation {
    Add,
    Subtract,
    AddSaturating,
    SubtractSaturating,
    Multiply,
    MultiplyHigh,
    MultiplyHighSigned,
    /// Of the lower halves.
    MultiplyHalves,
    /// Dividing by zero gives zero.
    Quotient,
    QuotientSigned,
    And,
    /// `a & !b`.
    AndNot,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    RotateRight,
    /// From the lowest `b` bits.
    ExtendSign,
    LeadingZeros,
    TrailingZeros,
    CountOnes,
    SwapBytes,
    ReverseBits,
    /// Spreads the low bits of `a` over the set bits of `b`, and the reverse.
    Deposit,
    Extract,
    /// Shifts `b` bits out of a CRC-32C.
    Crc,
    Equal,
    Greater,
    GreaterSigned,
    Minimum,
    Maximum,
    MinimumSigned,
    MaximumSigned,
    FloatAdd,
    FloatSubtract,
    FloatMultiply,
    FloatDivide,
    FloatRoot,
    /// `b`, unless `a` is strictly less, or greater.
    FloatMinimum,
    FloatMaximum,
    FloatEqual,
    FloatLess,
    FloatLessOrEqual,
    /// Conversions work on whole registers. `b` is the width of the result.
    SingleToDouble,
    DoubleToSingle,
    SignedToFloat,
    UnsignedToFloat,
    DoubleToSigned,
    DoubleToUnsigned,
}

#[inline(always)]
pub fn truncate(value: u64, width: u8) -> u64 {
    value & u64::MAX.wrapping_shr(64 - 8 * u32::from(width))
}

#[inline(always)]
pub fn signed(value: u64, width: u8) -> i64 {
    let unused = 64 - 8 * u32::from(width);
    (value.wrapping_shl(unused) as i64).wrapping_shr(unused)
}

pub fn float(bits: u64, width: u8) -> f64 {
    if width == 4 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) }
}

/// `None` for a NaN, whose bits differ between processors. For singles, rounding twice does no harm after one
/// operation on doubles.
fn float_bits(value: f64, width: u8) -> Option<u64> {
    (!value.is_nan()).then(|| if width == 4 { (value as f32).to_bits().into() } else { value.to_bits() })
}

pub fn multiply_add(operands: [u64; 3], width: u8) -> Option<u64> {
    let [a, b, c] = operands.map(|bits| float(bits, width));
    float_bits(if width == 4 { (a as f32).mul_add(b as f32, c as f32).into() } else { a.mul_add(b, c) }, width)
}

fn set_bits(mask: u64) -> impl Iterator<Item = (usize, u32)> {
    (0..64).filter(move |bit| mask >> bit & 1 == 1).enumerate()
}

impl Calculation {
    /// `None` where processors differ.
    #[inline(always)]
    pub fn apply(self, a: u64, b: u64, width: u8) -> Option<u64> {
        let (a, b, bits) = (truncate(a, width), truncate(b, width), 8 * u32::from(width));
        let (signed_a, signed_b, count) = (signed(a, width), signed(b, width), b.min(64) as u32);
        let all = |holds: bool| u64::from(holds).wrapping_neg();
        let result = match self {
            Self::Add => a.wrapping_add(b),
            Self::Subtract => a.wrapping_sub(b),
            Self::AddSaturating => a.saturating_add(b).min(truncate(u64::MAX, width)),
            Self::SubtractSaturating => a.saturating_sub(b),
            Self::Multiply => a.wrapping_mul(b),
            Self::MultiplyHigh => ((u128::from(a) * u128::from(b)) >> bits) as u64,
            Self::MultiplyHighSigned => ((i128::from(signed_a) * i128::from(signed_b)) >> bits) as u64,
            Self::MultiplyHalves => truncate(a, width / 2) * truncate(b, width / 2),
            Self::Quotient => a.checked_div(b).unwrap_or(0),
            Self::QuotientSigned if b == 0 => 0,
            Self::QuotientSigned => signed_a.wrapping_div(signed_b) as u64,
            Self::And => a & b,
            Self::AndNot => a & !b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => a.unbounded_shl(count),
            Self::ShiftRight => a.unbounded_shr(count),
            Self::ShiftRightSigned => signed_a.unbounded_shr(count) as u64,
            Self::RotateRight => a >> (b as u32 & (bits - 1)) | a << ((b as u32).wrapping_neg() & (bits - 1)),
            Self::ExtendSign => (a.wrapping_shl(64 - count) as i64).wrapping_shr(64 - count) as u64,
            Self::LeadingZeros => (a.leading_zeros() - (64 - bits)).into(),
            Self::TrailingZeros => a.trailing_zeros().min(bits).into(),
            Self::CountOnes => a.count_ones().into(),
            Self::SwapBytes => a.swap_bytes() >> (64 - bits),
            Self::ReverseBits => a.reverse_bits() >> (64 - bits),
            Self::Equal => all(a == b),
            Self::Greater => all(a > b),
            Self::GreaterSigned => all(signed_a > signed_b),
            Self::Minimum => a.min(b),
            Self::Maximum => a.max(b),
            Self::MinimumSigned => signed_a.min(signed_b) as u64,
            Self::MaximumSigned => signed_a.max(signed_b) as u64,
            _ => self.apply_rare(a, b, width)?,
        };
        Some(truncate(result, width))
    }

    fn apply_rare(self, a: u64, b: u64, width: u8) -> Option<u64> {
        const CRC_POLYNOMIAL: u64 = 0x82f6_3b78;
        let (x, y, all) = (float(a, width), float(b, width), |holds: bool| Some(u64::from(holds).wrapping_neg()));
        match self {
            Self::Deposit => Some(set_bits(b).map(|(rank, bit)| (a >> rank & 1) << bit).sum()),
            Self::Extract => Some(set_bits(b).map(|(rank, bit)| (a >> bit & 1) << rank).sum()),
            Self::Crc => Some((0..b).fold(a, |crc, _| crc >> 1 ^ ((crc & 1) * CRC_POLYNOMIAL))),
            Self::FloatAdd => float_bits(x + y, width),
            Self::FloatSubtract => float_bits(x - y, width),
            Self::FloatMultiply => float_bits(x * y, width),
            Self::FloatDivide => float_bits(x / y, width),
            Self::FloatRoot => float_bits(x.sqrt(), width),
            Self::FloatMinimum => Some(if x < y { a } else { b }),
            Self::FloatMaximum => Some(if x > y { a } else { b }),
            Self::FloatEqual => all(x == y),
            Self::FloatLess => all(x < y),
            Self::FloatLessOrEqual => all(x <= y),
            Self::SingleToDouble => float_bits(float(a, 4), 8),
            Self::DoubleToSingle => float_bits(x, 4),
            Self::SignedToFloat => {
                Some(if b == 4 { (a as i64 as f32).to_bits().into() } else { (a as i64 as f64).to_bits() })
            }
            Self::UnsignedToFloat => Some(if b == 4 { (a as f32).to_bits().into() } else { (a as f64).to_bits() }),
            Self::DoubleToSigned => {
                (x.abs() < (1u64 << (8 * b - 1)) as f64).then(|| truncate(x as i64 as u64, b as u8))
            }
            Self::DoubleToUnsigned => (0.0..(1u128 << (8 * b)) as f64).contains(&x).then_some(x as u64),
            _ => None,
        }
    }
}
