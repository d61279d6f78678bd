//! The numbers of a request. Each is checked as it is read, so none can be wrong further in.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, Unexpected};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

macro_rules! ranged {
    ($($(#[$doc:meta])* $name:ident: $min:literal ..= $max:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name(pub f32);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match f64::deserialize(deserializer)? {
                    value @ $min..=$max => Ok(Self(value as f32)),
                    value => Err(de::Error::custom(format_args!(
                        "must be from {} to {}, got {value:?}", $min, $max
                    ))),
                }
            }
        }

        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                let number = ObjectBuilder::new().schema_type(Type::Number);
                number.minimum(Some::<f64>($min)).maximum(Some::<f64>($max)).into()
            }
        }

        impl ToSchema for $name {}
    )*};
}

ranged! {
    Temperature: 0.0..=1e6;
    Probability: 0.0..=1.0;
    /// Subtracted from a logit.
    Penalty: -2.0..=2.0;
    /// Divides or multiplies a logit, which must stay finite.
    RepetitionPenalty: 1e-6..=1e6;
    Bias: -100.0..=100.0;
}

// Of either sign and up to 64 bits, also when written as `100.0`. A doc comment would show in the API
// document, on every such field.
#[derive(Clone, Copy, Debug, PartialEq, ToSchema)]
#[schema(value_type = i64)]
pub struct Integer(pub i128);

impl Integer {
    /// A count from `min` to `max`.
    pub fn within(self, min: usize, max: usize) -> Result<usize, String> {
        match usize::try_from(self.0) {
            Ok(count) if count > max => Err(format!("must be at most {max}, got {count}")),
            Ok(count) if count >= min => Ok(count),
            _ => Err(format!("must be at least {min}, got {}", self.0)),
        }
    }

    /// A count for which 0 and below mean "off", and anything huge means "all".
    pub fn or_off(self) -> u32 {
        self.0.clamp(0, u32::MAX.into()) as u32
    }

    pub fn as_seed(self) -> u64 {
        self.0 as u64
    }

    pub fn as_priority(self) -> i64 {
        self.0.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Integer;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a whole number of at most 64 bits")
            }

            fn visit_i64<E>(self, value: i64) -> Result<Integer, E> {
                Ok(Integer(value.into()))
            }

            fn visit_u64<E>(self, value: u64) -> Result<Integer, E> {
                Ok(Integer(value.into()))
            }

            fn visit_f64<E: de::Error>(self, value: f64) -> Result<Integer, E> {
                let whole = value.fract() == 0.0 && value.abs() < u64::MAX as f64;
                whole
                    .then_some(Integer(value as i128))
                    .ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

impl RepetitionPenalty {
    /// As the shard takes it, which keeps no history for a penalty of 0.
    pub fn or_off(self) -> f32 {
        if self.0 == 1.0 { 0.0 } else { self.0 }
    }
}
