//! Element types and their names.

use std::fmt;
use std::str::FromStr;

use safetensors::Dtype as Safe;

use crate::error::{Error, bail, error};
use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Float,
    Signed,
    Unsigned,
    Bool,
    Complex,
    /// Bits that are no single number.
    Packed,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $torch:literal $width:literal $kind:ident $($safe:ident)?,)*) => {
        /// The type of a tensor's elements. It parses from its own name (`bf16`) or torch's
        /// (`bfloat16`).
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`torch.", $torch, "`")] $variant,)*
        }

        const TABLE: &[Row] = &[$(Row {
            dtype: DType::$variant,
            name: $name,
            torch: $torch,
            width: $width,
            kind: Kind::$kind,
            safetensors: &[$(Safe::$safe)?],
        },)*];
    };
}

struct Row {
    dtype: DType,
    name: &'static str,
    torch: &'static str,
    width: usize,
    kind: Kind,
    safetensors: &'static [Safe],
}

dtypes! {
    F32 "f32" "float32" 4 Float F32,
    BF16 "bf16" "bfloat16" 2 Float BF16,
    F16 "f16" "float16" 2 Float F16,
    F64 "f64" "float64" 8 Float F64,
    I64 "i64" "int64" 8 Signed I64,
    I32 "i32" "int32" 4 Signed I32,
    I16 "i16" "int16" 2 Signed I16,
    I8 "i8" "int8" 1 Signed I8,
    U64 "u64" "uint64" 8 Unsigned U64,
    U32 "u32" "uint32" 4 Unsigned U32,
    U16 "u16" "uint16" 2 Unsigned U16,
    U8 "u8" "uint8" 1 Unsigned U8,
    Bool "bool" "bool" 1 Bool BOOL,
    F8E4M3 "f8e4m3" "float8_e4m3fn" 1 Float F8_E4M3,
    F8E4M3Fnuz "f8e4m3fnuz" "float8_e4m3fnuz" 1 Float F8_E4M3FNUZ,
    F8E5M2 "f8e5m2" "float8_e5m2" 1 Float F8_E5M2,
    F8E5M2Fnuz "f8e5m2fnuz" "float8_e5m2fnuz" 1 Float F8_E5M2FNUZ,
    F8E5M3 "f8e5m3" "float8_e5m3fnu" 1 Float,
    F8E8M0 "f8e8m0" "float8_e8m0fnu" 1 Float F8_E8M0,
    F4x2 "f4x2" "float4_e2m1fn_x2" 1 Packed F4,
    C128 "c128" "complex128" 16 Complex,
    C64 "c64" "complex64" 8 Complex C64,
    C32 "c32" "complex32" 4 Complex,
    BC32 "bc32" "bcomplex32" 4 Complex,
    Bits8 "bits8" "bits8" 1 Packed,
    Bits16 "bits16" "bits16" 2 Packed,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.row().width
    }

    fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub(crate) fn kind(self) -> Kind {
        self.row().kind
    }

    pub(crate) fn is_float(self) -> bool {
        self.kind() == Kind::Float
    }

    pub(crate) fn is_float8(self) -> bool {
        self.is_float() && self.size() == 1
    }

    /// A float that models compute with: f16, bf16, f32 or f64.
    pub(crate) fn is_wide_float(self) -> bool {
        self.is_float() && !self.is_float8()
    }

    /// The narrowest float in which arithmetic on these values loses nothing to speak of.
    pub(crate) fn at_least_f32(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }

    /// Fails if there is no cast to `to` at all, whatever the values.
    pub(crate) fn check_cast(self, to: Self) -> Result<(), Error> {
        let is_number = |dtype: Self| !matches!(dtype.kind(), Kind::Complex | Kind::Packed);
        if self == to {
            return Ok(());
        }
        if !(is_number(self) && is_number(to)) {
            bail!(
                Cast,
                "{self} cannot be cast to {to}; drop the tensor if it is not needed"
            );
        }
        if to.is_float8() {
            bail!(
                Cast,
                "{self} cannot be cast to {to}, which would need a scale; use f16, bf16, f32 or f64"
            );
        }
        Ok(())
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.kind(), Kind::Signed | Kind::Unsigned)
    }

    /// The type of each real number in an element: a complex number holds two.
    pub(crate) fn component(self) -> Self {
        match self {
            Self::C128 => Self::F64,
            Self::C64 => Self::F32,
            Self::C32 => Self::F16,
            Self::BC32 => Self::BF16,
            _ => self,
        }
    }

    /// In the `torch` module.
    pub(crate) fn torch_name(self) -> &'static str {
        self.row().torch
    }

    /// From the name of a dtype in the `torch` module.
    pub(crate) fn from_torch(name: &str) -> Option<Self> {
        let name = if matches!(name, "bits1x8" | "bits2x4" | "bits4x2") {
            "bits8"
        } else {
            name
        };
        TABLE
            .iter()
            .find(|row| row.torch == name)
            .map(|row| row.dtype)
    }

    pub(crate) fn from_safetensors(dtype: Safe) -> Option<Self> {
        TABLE
            .iter()
            .find(|row| row.safetensors == [dtype])
            .map(|row| row.dtype)
    }

    pub(crate) fn to_safetensors(self) -> Option<Safe> {
        self.row().safetensors.first().copied()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().name)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.to_lowercase().replace("fp", "f");
        let own = TABLE
            .iter()
            .find(|row| row.name == name)
            .map(|row| row.dtype);
        own.or_else(|| Self::from_torch(name.trim_start_matches("torch.")))
            .ok_or_else(|| {
                let common = TABLE
                    .iter()
                    .take_while(|row| !row.dtype.is_float8())
                    .map(|row| row.name);
                error!(
                    Usage,
                    "`{text}` is no dtype; use one of {}",
                    text::list(common)
                )
            })
    }
}

impl serde::Serialize for DType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for DType {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
